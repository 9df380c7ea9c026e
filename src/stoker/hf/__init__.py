"""A task for a transformers model as it is."""
