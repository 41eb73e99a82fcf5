"""Multiplayer ViZDoom matches, recorded in the OpenCS2 layout."""
