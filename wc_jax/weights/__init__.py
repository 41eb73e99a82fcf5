"""Bundles, and the importer for the authors' tensors."""
