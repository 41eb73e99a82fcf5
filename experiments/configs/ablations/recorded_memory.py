"""The control's weights, in clients that get the recorded frames of the entry that they retrieve."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "paper") -> ConfigDict:
    config = config_files.load(__file__, "scene", preset)
    config.scoring.scene = "recorded"
    return config
