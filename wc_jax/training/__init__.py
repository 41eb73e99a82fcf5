"""Losses, optimizers and the training loops."""
