"""From a step's number to its micro-batches."""
