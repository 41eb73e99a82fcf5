"""The image of features does not look up what earlier frames showed."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "doom") -> ConfigDict:
    config = config_files.load(__file__, "priors", preset)
    config.model.generator.recall_hidden = 0
    return config
