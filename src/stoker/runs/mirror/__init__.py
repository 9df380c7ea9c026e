"""A run in a bucket. Training writes to a local copy, which is uploaded behind the loop.

Only head.json ever changes, and only by conditional writes. Every other object has a name that belongs to
one term of the lease and is never used again. So a writer that has lost its lease can spoil nothing, however
long it was frozen: its writes go to names that nobody reads, and it deletes only what a head of its own no
longer listed, which no later head can list again.
"""
