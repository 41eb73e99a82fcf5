"""The field is max-pooled over 2 x 2 tokens."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "paper") -> ConfigDict:
    config = config_files.load(__file__, "control", preset)
    config.model.generator.field_downsample = 2
    return config
