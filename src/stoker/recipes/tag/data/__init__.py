"""From the user's files to cached rows and batches."""
