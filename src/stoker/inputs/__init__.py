"""Users' files in, indexed caches out."""
