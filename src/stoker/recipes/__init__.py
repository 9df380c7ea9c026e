"""Recipes: each goes from a user's files to a scored, usable model."""
