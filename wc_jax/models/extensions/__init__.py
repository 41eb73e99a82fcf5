"""Additions to the paper's generator. They all reach it through one optional `hook.Hook`."""
