"""The run folder: its lock, event log, checkpoints and model."""
