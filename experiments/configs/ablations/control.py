"""The control of the field's ablations and of the baselines: a short stage 2 (Table 5)."""

from ml_collections import ConfigDict

from wc_jax.training import config_files


def get_config(preset: str = "paper") -> ConfigDict:
    config = config_files.without_priors(config_files.load(__file__, "../stage2", preset))
    config.init = "ablation:parents/stage1"
    config.scoring.control = "control"
    config.sample_every = 0
    if preset == "paper":
        config.update(steps=6000, keep_steps=())
        config.optimizer.clip = "per_group"
    elif preset == "mini":
        config.update(steps=1400, batch_size=8, accumulate=1)
        config.model.sampling.solver_steps = 4
    else:
        config.update(steps=2400 if preset == "doom" else 50, batch_size=4, short_share=1.0, frames=5)
        config.loss.foreground_gain = 10.0
        config.model.sampling.solver_steps = 4
    return config
