"""Scores and pictures of generated rounds."""
