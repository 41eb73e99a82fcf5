"""Stage 3."""

from ml_collections import ConfigDict

from wc_jax.cli import configs


def get_config(preset: str = "paper") -> ConfigDict:
    config = configs.load(__file__, "../../stage3", preset)
    config.init = "ablation:parents/stage2s"
    return config
