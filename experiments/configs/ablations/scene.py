"""The control of the ablations of scene state: stage 4, with the paper's retrieval."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "paper") -> ConfigDict:
    config = config_files.load(__file__, "../stage4", preset)
    config.init = "ablation:parents/stage3"
    config.model.sampling.retrieval = "holes"
    config.scoring.control = "scene"
    config.teacher = "ablation:parents/stage2" if preset == "paper" else "ablation:parents/stage2s"
    return config
