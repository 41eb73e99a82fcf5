"""The control's weights, in clients that retrieve the frames in which each surface was first seen."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "paper") -> ConfigDict:
    config = config_files.load(__file__, "scene", preset)
    config.scoring.scene = "first"
    return config
