"""Stage 1, from which every ablation of the field and both baselines start."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "paper") -> ConfigDict:
    config = config_files.without_priors(
        config_files.load(__file__, "../../stage1", "paper_long" if preset == "paper" else preset)
    )
    if preset == "paper":
        config.init = "ablation:parents/backbone"
    if preset == "mini":
        config.update(steps=1000, batch_size=8, accumulate=1, sample_every=0)
    if preset == "doom":
        config.update(steps=1200, batch_size=4, detach_first=0.5, sample_every=0)
    return config
