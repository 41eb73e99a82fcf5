"""Stage 2s."""

from ml_collections import ConfigDict

from wc_jax.cli import configs


def get_config(preset: str = "paper") -> ConfigDict:
    config = configs.load(__file__, "../../stage2s", preset)
    config.init = "ablation:parents/stage2"
    return config
