"""`music`: from MIDI files to new multitrack songs."""
