"""Stage 1. `paper` starts from Wan2.2-TI2V-5B, and `paper_long` from `paper`. The others start from scratch.

    python experiments/stage1_bidirectional.py --config=experiments/configs/stage1.py:doom --workdir=runs/stage1 \\
        --config.data=runs/doom/data

That takes 2 minutes on one Arm core, and `val_loss` falls from 1.2 to about 0.52.
`wc-jax plan` gives the hours of `paper`.
"""

from ml_collections import ConfigDict

from wc_jax.training import config_files
from wc_jax.training.config import OptimizerConfig

recipes = config_files.beside(__file__, "recipes")

PRESETS = {
    "paper": "the paper's first run, from Wan2.2-TI2V-5B",
    "paper_long": "its second, on longer windows",
    "mini": "the paper's run in miniature, which made the shipped `mini`",
    "mini_gpu": "the same with 100M weights at 320 x 240, for one GPU",
    "doom": "the recipe of the shipped `doom`",
    "doom_deathmatch": "the same model for deathmatches, trained for longer",
    "tiny": "a shrunken run that checks an installation",
}


def get_config(preset: str = "paper") -> ConfigDict:
    config_files.require(preset, *PRESETS)
    if preset.startswith(("paper", "mini")):
        config = config_files.base_config(1, "paper_noscene", data="", steps=34_000, batch_size=256, frames=21)
        config.update(seed=20260714, checkpoint_every=0, validate_every=1000)
        config.optimizer.lr = 1e-5
        if preset == "paper_long":
            config.update(steps=6000, frames=41)
        if preset.startswith("mini"):
            recipes.in_miniature(config, preset, steps=500)
            config.short_share = 1.0
            config.optimizer.decay_share = 0.0  # Stage 2 goes on at the same rates.
    else:
        optimizer = OptimizerConfig(lr=3e-3, muon_lr=1e-2, b1=0.9, b2=0.99, warmup_steps=20)
        config = config_files.base_config(
            1, preset, data="shipped:rounds", steps=200, batch_size=8, frames=5, optimizer=optimizer
        )
        config.loss.timestep_weight = False
        config.optimizer.module_lrs.priors = 5e-3
        if preset == "doom_deathmatch":
            config.update(data="", synthetic_game="deathmatch")
        if preset == "tiny":
            config.update(steps=100, batch_size=4, sample_every=0)
    config.model.generator.update(injector_hidden=0, body_image=False, spread_hidden=0)
    return config
