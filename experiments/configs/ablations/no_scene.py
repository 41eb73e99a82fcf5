"""Trained without scene state."""

from ml_collections import ConfigDict

from wc_jax.cli import configs


def get_config(preset: str = "paper") -> ConfigDict:
    config = configs.load(__file__, "../stage4", preset + "_noscene" * (preset != "tiny"))
    config.update(init="ablation:parents/stage3_noscene", teacher="ablation:parents/stage2")
    config.model.sampling.bank, config.scoring.control = 0, "scene"
    return config
