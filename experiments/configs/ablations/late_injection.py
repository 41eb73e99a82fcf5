"""The field is added three quarters of the way through the layers: after number 22 of the paper's 30."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "paper") -> ConfigDict:
    config = config_files.load(__file__, "control", preset)
    config.model.generator.injector_block = (3 * config.model.generator.layers - 1) // 4
    return config
