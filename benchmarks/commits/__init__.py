"""Whether two commits train alike."""
