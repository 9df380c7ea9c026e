"""Commands, the progress display and exit codes. Torch is imported only once work starts."""
