"""`doctor`: whether this machine can be trusted with a long run."""
