"""MIDI files and sound, to and from songs on the grid."""
