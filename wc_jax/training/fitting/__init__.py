"""Small things that are fitted to recordings without a training loop."""
