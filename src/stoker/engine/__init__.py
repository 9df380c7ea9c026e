"""The one training loop and all that it needs. It knows no recipe and never prints."""
