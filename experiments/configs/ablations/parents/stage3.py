"""Stage 3."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "paper") -> ConfigDict:
    config = config_files.load(__file__, "../../stage3", preset)
    config.init = "ablation:parents/stage2s"
    return config
