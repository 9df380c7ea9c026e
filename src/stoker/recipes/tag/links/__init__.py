"""Where a link should go, and putting it into a draft."""
