"""Skipped steps, rollbacks, divergence and signals."""
