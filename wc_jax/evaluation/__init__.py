"""Scores, reports and comparison videos of generated rounds."""
