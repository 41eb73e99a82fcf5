"""Stage 3, from stage 2s. Without `--config.init`, that is the published or the shipped one.

The `_noscene` presets train without memory windows. `paper_noscene` starts from stage 2.

    python experiments/stage3_causal.py --config=experiments/configs/stage3.py:doom --workdir=runs/stage3 \\
        --config.data=runs/doom/data --config.init=runs/stage2s/model

That takes 20 minutes on one Arm core. `val_loss` stays near 0.24, as the parent's blocks already need little context.
`wc-jax plan` gives the hours of `paper`.
"""

from ml_collections import ConfigDict

from wc_jax.training import config_files
from wc_jax.training.config import OptimizerConfig

recipes = config_files.beside(__file__, "recipes")

PRESETS = {
    "paper": "the paper's run",
    "paper_noscene": "the same without scene state, from stage 2",
    "paper_lora": "adapters on the published stage 3, for one GPU",
    "mini": "the paper's run in miniature, which made the shipped `mini`",
    "mini_noscene": "the same without scene state",
    "mini_gpu": "the same with 100M weights at 320 x 240, for one GPU",
    "doom": "the recipe of the shipped `doom`",
    "doom_deathmatch": "the same model for deathmatches, trained for longer",
    "doom_noscene": "the same without scene state",
    "tiny": "a shrunken run that checks an installation",
}


def get_config(preset: str = "paper") -> ConfigDict:
    config_files.require(preset, *PRESETS)
    if preset.startswith(("paper", "mini")):
        model = "paper_noscene" if preset.endswith("_noscene") else "paper"
        config = config_files.base_config(3, model, data="", steps=5000, batch_size=64, frames=41, seed=20260901)
        config.update(checkpoint_every=0, validate_every=1000, weighted_clips=True)
        config.optimizer.clip = "per_group"
        config.optimizer.module_lrs.update(state_injector=1.4e-3, observer_signals=1.98e-4, ray_embedding=1e-4)
        config.ema.update(decay=0.999, start=300)
        config.loss.foreground_gain = 2.0
        if model == "paper":
            config.seed = 20260902
            config.loss.context_levels = (16.0, 32.0)
            config.memory.share = 0.8
        if preset.startswith("mini"):
            recipes.in_miniature(config, preset, steps=1120, rate=0.5)
            config.init = "" if preset == "mini_gpu" else "shipped:mini/teacher"
            return config
        config.init = config_files.published({"paper": "2s", "paper_noscene": "2", "paper_lora": "3"}[preset])
        return recipes.with_lora(config, steps=1000) if preset == "paper_lora" else config

    optimizer = OptimizerConfig(lr=1.5e-3, muon_lr=4e-3, b1=0.9, b2=0.99, warmup_steps=20, decay_share=0.9)
    config = config_files.base_config(
        3, preset, data="shipped:rounds", steps=1200, batch_size=8, frames=9, optimizer=optimizer
    )
    config.update(init="shipped:stage2s", detach_first=0.5, seed=3, log_every=50, checkpoint_every=250)
    config.optimizer.module_lrs.priors = 5e-4
    config.ema.update(decay=0.99, start=100)
    # Context is noised far more than in the paper, because a small model's own frames are far from recorded ones.
    config.loss.update(timestep_weight=False, foreground_gain=3.0, context_levels=(50.0, 500.0))
    config.memory.update(share=0.0 if preset == "doom_noscene" else 0.6, recent=4)
    if preset == "doom_deathmatch":
        config.update(data="", init="", synthetic_game="deathmatch", steps=7200)
    if preset == "tiny":
        config.update(init="", steps=100, batch_size=4, sample_every=0)
        config.memory.share = 1.0
    return config
