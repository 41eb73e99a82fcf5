"""The Python API, whose names `wc_jax` itself exports. The command line and play are built on it."""
