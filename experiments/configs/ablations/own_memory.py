"""The control's weights, in clients that retrieve only their own earlier blocks."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "paper") -> ConfigDict:
    config = config_files.load(__file__, "scene", preset)
    config.scoring.scene = "own"
    return config
