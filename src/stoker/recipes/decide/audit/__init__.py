"""`stoker audit`: the training rows whose label is most likely wrong."""
