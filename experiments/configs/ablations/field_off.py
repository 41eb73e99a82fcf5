"""The control's weights, with the injector's output dropped."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "paper") -> ConfigDict:
    config = config_files.load(__file__, "control", preset)
    config.scoring.field = "dropped"
    return config
