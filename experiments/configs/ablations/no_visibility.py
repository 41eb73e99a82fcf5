"""The field shows players through walls, in training too."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "paper") -> ConfigDict:
    config = config_files.load(__file__, "control", preset)
    config.model.conditioning.field.visibility_gate = False
    return config
