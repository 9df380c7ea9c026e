"""A run folder, shown: its scores as text, its page and its model card. Nothing here imports torch."""
