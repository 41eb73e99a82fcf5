"""The state that clients share, and what a generator is told about it."""
