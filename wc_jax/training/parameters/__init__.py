"""The weights that a run trains: where they start, which of them train, and their optimizer."""
