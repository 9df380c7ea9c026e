"""From a table of texts or records with answers, to calibrated probabilities over choices."""
