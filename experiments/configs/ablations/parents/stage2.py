"""The whole of stage 2, from which the ablations of scene state start."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "paper") -> ConfigDict:
    config = config_files.load(__file__, "../../stage2", preset)
    config.init = "ablation:parents/stage1" if preset == "paper" else "ablation:parents/backbone"
    return config
