"""The default prior, which writes a song note by note."""
