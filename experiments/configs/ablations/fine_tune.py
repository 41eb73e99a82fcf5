"""The control of ablations that start from trained weights: a little more of stage 3, with nothing changed."""

from ml_collections import ConfigDict

from wc_jax.training import config_files

PARENTS = {
    "paper": "hf://ZiyangYe/WorldCast",
    "mini": "shipped:mini/stage3",
    "doom": "shipped:stage3",
    "tiny": "ablation:parents/stage3",
}


def get_config(preset: str = "paper") -> ConfigDict:
    config = config_files.load(__file__, "../stage3", preset)
    config.update(init=PARENTS[preset], sample_every=0)
    config.scoring.control = "fine_tune"
    if preset == "paper":
        config.steps = 1000
        return config
    # The rates are about a tenth of stage 3's, so that a few rounds do not wipe out what the parent has learnt.
    config.optimizer.update(lr=1.5e-4, muon_lr=4e-4, warmup_steps=20)
    config.optimizer.module_lrs.priors /= 10
    config.update(steps=100, batch_size=4, accumulate=1, log_every=20, validate_every=0)
    config.memory.share = 0.0  # One kind of window compiles sooner.
    config.ema.update(decay=0.9, start=0)
    config.model.sampling.solver_steps = 2
    return config
