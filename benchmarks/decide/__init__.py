"""`decide` on public data, beside its baselines and rivals."""
