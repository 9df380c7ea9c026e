"""`distill`: from raw text and a teacher encoder to a tiny ALBERT."""
