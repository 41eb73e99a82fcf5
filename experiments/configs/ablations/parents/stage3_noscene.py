"""Stage 3 without memory windows."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "paper") -> ConfigDict:
    config = config_files.load(__file__, "../../stage3", preset if preset == "tiny" else f"{preset}_noscene")
    config.init = "ablation:parents/stage2"
    config.memory.share = 0.0
    config.model.sampling.bank = 0
    return config
