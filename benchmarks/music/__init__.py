"""`music` against a transformer over REMI tokens, and what its parts give."""
