"""A run in its folder: its record, checkpoints, log and validation."""
