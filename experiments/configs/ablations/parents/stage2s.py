"""Stage 2s."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "paper") -> ConfigDict:
    config = config_files.load(__file__, "../../stage2s", preset)
    config.init = "ablation:parents/stage2@20000" if preset == "paper" else "ablation:parents/stage2"
    return config
