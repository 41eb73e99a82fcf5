"""No image of features at all, and the larger DiT that then has to learn the map."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "doom") -> ConfigDict:
    return config_files.without_priors(config_files.load(__file__, "priors", preset))
