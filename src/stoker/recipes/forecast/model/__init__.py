"""The network, its losses, and what it needs to predict."""
