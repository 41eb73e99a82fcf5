"""The control's weights, with the injector's output dropped."""

from ml_collections import ConfigDict

from wc_jax.cli import configs


def get_config(preset: str = "paper") -> ConfigDict:
    config = configs.load(__file__, "control", preset)
    config.scoring.field = "dropped"
    return config
