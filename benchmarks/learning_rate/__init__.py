"""`Optim(lr="auto")` against a grid of learning rates."""
