"""Trained without scene state."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "paper") -> ConfigDict:
    config = config_files.load(__file__, "../stage4", preset if preset == "tiny" else f"{preset}_noscene")
    config.update(init="ablation:parents/stage3_noscene", teacher="ablation:parents/stage2")
    config.model.sampling.bank = 0
    config.scoring.control = "scene"
    return config
