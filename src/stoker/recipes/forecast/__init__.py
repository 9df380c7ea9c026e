"""`forecast`: from price histories to distributions and joint paths of returns."""
