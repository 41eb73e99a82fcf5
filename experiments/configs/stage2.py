"""Stage 2, from stage 1. Without `--config.init`, `doom` goes on from the shipped stage-2 bundle.

    python experiments/stage2_player_state.py --config=experiments/configs/stage2.py:doom --workdir=runs/stage2 \\
        --config.data=runs/doom/data --config.init=runs/stage1/model

That takes an hour on one Arm core, and `val_loss` falls from 0.69 to about 0.23.
`wc-jax plan` gives the hours of `paper`.
"""

from ml_collections import ConfigDict

from wc_jax.training import config_files
from wc_jax.training.config import OptimizerConfig

recipes = config_files.beside(__file__, "recipes")

PRESETS = {
    "paper": "the paper's run",
    "mini": "the paper's run in miniature, which made the shipped `mini`",
    "mini_gpu": "the same with 100M weights at 320 x 240, for one GPU",
    "doom": "the recipe of the shipped `doom`",
    "doom_deathmatch": "the same model for deathmatches, trained for longer",
    "tiny": "a shrunken run that checks an installation",
}


def get_config(preset: str = "paper") -> ConfigDict:
    config_files.require(preset, *PRESETS)
    if preset.startswith(("paper", "mini")):
        config = config_files.base_config(
            2, "paper_noscene", data="", steps=25_000, batch_size=64, frames=41, seed=20260829
        )
        config.optimizer.module_lrs.state_injector = 1.4e-3
        config.update(checkpoint_every=0, validate_every=1000)
        config.update(weighted_clips=True, keep_steps=(20_000,))  # Stage 2s starts there.
        config.ema.update(decay=0.999, start=300)
        config.loss.foreground_gain = 2.0
        if preset.startswith("mini"):
            recipes.in_miniature(config, preset, steps=10_000)
            config.short_share = 1.0  # The map is learnt soonest from many short windows.
        return config

    optimizer = OptimizerConfig(lr=3e-3, muon_lr=1e-2, b1=0.9, b2=0.99, warmup_steps=20, decay_share=0.7)
    config = config_files.base_config(
        2, preset, data="shipped:rounds", steps=10000, batch_size=8, frames=9, optimizer=optimizer
    )
    # The priors explain most of a frame, so every step can be spent on windows of one block.
    config.update(init="shipped:stage2", short_share=1.0, detach_first=0.5, seed=2, log_every=50)
    config.optimizer.module_lrs.priors = 4e-3
    config.ema.update(decay=0.99, start=100)
    config.loss.update(timestep_weight=False, foreground_gain=3.0)
    config.model.generator.spread_hidden = 0  # Stage 2s adds it, once the guess has settled.
    if preset == "doom_deathmatch":
        config.update(data="", init="", synthetic_game="deathmatch", steps=18_000, checkpoint_every=250)
    if preset == "tiny":
        config.update(init="", steps=400, batch_size=4, short_share=1.0)
    return config
