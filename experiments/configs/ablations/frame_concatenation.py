"""A baseline: two views side by side in one frame, with state tokens."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "paper") -> ConfigDict:
    config = config_files.load(__file__, "joint_attention", preset)
    config.model.generator.side_by_side = True
    return config
