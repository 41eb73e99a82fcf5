"""What a script in `experiments/` is handed, and how that is put together from a config."""
