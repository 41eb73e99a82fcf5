"""Rays relative to the window's first camera. That is the paper's way, so only the small presets change."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "paper") -> ConfigDict:
    config = config_files.load(__file__, "control", preset)
    config.model.conditioning.ray_anchor = "window"
    return config
