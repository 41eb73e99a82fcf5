"""Players weigh no more in the loss than walls do."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "paper") -> ConfigDict:
    config = config_files.load(__file__, "control", preset)
    config.loss.foreground_gain = 0.0
    return config
