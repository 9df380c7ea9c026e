"""Rows from many files: listed, indexed in blocks, ordered in lanes, and read through the cache."""
