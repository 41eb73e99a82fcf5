"""The state model and the depth head. `paper` has the released sizes; its recipe is ours and is not tuned.

    python experiments/train_state_model.py --config=experiments/configs/state_model.py:doom --workdir=runs/state \\
        --config.data=runs/doom/data

That takes 15 minutes on one Arm core. `depth_accuracy` ends near 0.94, and `cell_accuracy` near 0.93.
"""

import dataclasses

from ml_collections import ConfigDict

from wc_jax.models import presets
from wc_jax.training import config_files
from wc_jax.training.config import OptimizerConfig, StateRunConfig

PRESETS = {
    "paper": "the released sizes, with a recipe of ours",
    "mini": "the recipe of the shipped `mini`",
    "mini_gpu": "the same",
    "doom": "the recipe of the shipped `doom`",
    "doom_deathmatch": "the same for deathmatches",
    "tiny": "a short run that checks an installation",
}


def get_config(preset: str = "paper") -> ConfigDict:
    config_files.require(preset, *PRESETS)
    optimizer = OptimizerConfig(lr=1e-4, b1=0.9, b2=0.95, warmup_steps=1000, decay_share=0.9)
    config = ConfigDict(dataclasses.asdict(StateRunConfig(data="", steps=50_000, batch_size=32, optimizer=optimizer)))
    if preset == "paper":
        return config

    config.update(data="shipped:rounds", steps=4000, batch_size=16, log_every=100, cell_size=(128.0, 128.0, 64.0))
    config.update(latent_noise=0.3, depth_frames=2, synthetic_game="doom", val_batches=4)
    config.optimizer.update(lr=3e-3, warmup_steps=50, weight_decay=0.1)
    config.model.update(dataclasses.asdict(presets.DOOM_STATE))
    if preset not in ("doom", "tiny"):
        config.update(data="shipped:mini/rounds" if preset == "mini" else "", synthetic_game="deathmatch")
    if preset.startswith("mini"):
        config.latent_noise = 0.45  # Its latents are twice as large.
    if preset == "tiny":
        config.update(steps=200, batch_size=8, log_every=20)
    return config
