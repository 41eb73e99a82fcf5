"""Rollouts of recorded rounds, written as videos and arrays: on a mesh, or as peers on a network."""
