"""Stage 3 without memory windows."""

from ml_collections import ConfigDict

from wc_jax.cli import configs


def get_config(preset: str = "paper") -> ConfigDict:
    config = configs.load(__file__, "../../stage3", preset + "_noscene" * (preset != "tiny"))
    config.init, config.memory.share, config.model.sampling.bank = "ablation:parents/stage2", 0.0, 0
    return config
