"""The image of features is only added to the tokens. The DiT does not denoise around its guess."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "doom") -> ConfigDict:
    config = config_files.load(__file__, "priors", preset)
    config.model.generator.prior_skip = False
    return config
