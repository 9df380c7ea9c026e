"""What trains, by which optimiser and schedule, and for how many steps."""
