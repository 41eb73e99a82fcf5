"""Stage 2s, from stage 2: still bidirectional, now with a teammate's block. It runs with `stage2_player_state.py`.

`paper` adds the rays and the observer signals. The authors began it from step 20,000 of stage 2, and have published
only step 25,000, which is the default here. Without `--config.init`, `doom` and `mini` start from shipped bundles.

    python experiments/stage2_player_state.py --config=experiments/configs/stage2s.py:doom --workdir=runs/stage2s \\
        --config.data=runs/doom/data --config.init=runs/stage2/model

That takes 14 minutes on one Arm core, and `val_loss`, now of longer windows, falls from 0.29 to about 0.28.
`wc-jax plan` gives the hours of `paper`.
"""

from ml_collections import ConfigDict

from wc_jax.training import config_files
from wc_jax.training.config import OptimizerConfig

recipes = config_files.beside(__file__, "recipes")

PRESETS = {
    "paper": "the paper's settings, by default from the published stage 2",
    "paper_lora": "adapters on the published stage 2s, for one GPU",
    "mini": "the paper's run in miniature, which made the shipped `mini`",
    "mini_gpu": "the same with 100M weights at 320 x 240, for one GPU",
    "doom": "the recipe of the shipped `doom`",
    "doom_deathmatch": "the same model for deathmatches, trained for longer",
    "tiny": "a shrunken run that checks an installation",
}


def get_config(preset: str = "paper") -> ConfigDict:
    config_files.require(preset, *PRESETS)
    if preset.startswith(("paper", "mini")):
        config = config_files.base_config(2, "paper", data="", steps=5000, batch_size=64, frames=41, seed=20260902)
        config.update(checkpoint_every=0, validate_every=1000, weighted_clips=True)
        config.optimizer.clip = "per_group"
        config.optimizer.module_lrs.update(state_injector=1.4e-3, observer_signals=1.98e-4, ray_embedding=1e-4)
        config.ema.update(decay=0.999, start=300)
        config.loss.foreground_gain = 2.0
        config.memory.update(share=0.8, recent=32)
        if preset.startswith("mini"):
            recipes.in_miniature(config, preset, steps=650, rate=0.5)
            config.init = "" if preset == "mini_gpu" else "shipped:mini/teacher"
            return config
        config.init = config_files.published("2" if preset == "paper" else "2s")
        return config if preset == "paper" else recipes.with_lora(config, steps=1000)

    optimizer = OptimizerConfig(lr=2e-3, muon_lr=6e-3, b1=0.9, b2=0.99, warmup_steps=20, decay_share=0.8)
    config = config_files.base_config(
        2, preset, data="shipped:rounds", steps=1200, batch_size=8, frames=9, optimizer=optimizer
    )
    config.update(init="shipped:stage2", short_share=0.9, detach_first=0.5, seed=6, log_every=50, checkpoint_every=250)
    config.optimizer.module_lrs.priors = 1e-3
    config.ema.update(decay=0.99, start=100)
    config.loss.update(timestep_weight=False, foreground_gain=3.0)
    # Without recent frames, every repainted panel in the target must be read from the memory.
    config.memory.update(share=0.6, recent=0)
    if preset == "doom_deathmatch":
        config.update(data="", init="", synthetic_game="deathmatch", steps=7200)
    if preset == "tiny":
        config.update(init="", steps=20, short_share=0.0, batch_size=4, log_every=10, sample_every=0)
        config.memory.share = 1.0
    return config
