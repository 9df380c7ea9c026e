"""All faults at random moments, over all features. See __main__.py."""
