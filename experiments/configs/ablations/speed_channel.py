"""An example of an extension: the field gains a channel that says how fast each player moves."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "paper") -> ConfigDict:
    config = config_files.load(__file__, "fine_tune", preset)
    config.model.generator.field_channels = ("speed",)
    return config
