"""The control's weights, in clients that retrieve nothing."""

from ml_collections import ConfigDict

from wc_jax.cli import configs


def get_config(preset: str = "paper") -> ConfigDict:
    config = configs.load(__file__, "scene", preset)
    config.scoring.scene = "off"
    return config
