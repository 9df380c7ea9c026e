"""Looking inside a run: one step of it again, or a trial of a user's script. Neither changes the run."""
