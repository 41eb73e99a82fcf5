"""The players are not drawn in the image of features, so only the field places them."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "doom") -> ConfigDict:
    config = config_files.load(__file__, "priors", preset)
    config.model.generator.body_image = False
    return config
