"""What a run is, what may change, and what it saves."""
