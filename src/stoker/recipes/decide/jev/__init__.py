"""`decide` in the place of TypeSafe's Jev API: its questions and states, and training from its log."""
