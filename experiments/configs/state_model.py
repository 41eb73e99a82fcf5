"""The state model and the depth head. `paper` has the released sizes; its recipe is ours and is not tuned."""

import dataclasses

from ml_collections import ConfigDict

from wc_jax.cli import presets
from wc_jax.training.config import HeadsRunConfig, OptimizerConfig


def get_config(preset: str = "paper") -> ConfigDict:
    presets.require(preset, "paper", "doom", "tiny")
    optimizer = OptimizerConfig(lr=1e-4, b1=0.9, b2=0.95, warmup_steps=1000, decay_share=0.9)
    config = ConfigDict(dataclasses.asdict(HeadsRunConfig(data="", steps=50_000, batch_size=32, optimizer=optimizer)))
    if preset == "paper":
        return config

    config.update(data="shipped:rounds", steps=4000, batch_size=16, log_every=100, cell_size=(128.0, 128.0, 64.0))
    config.update(latent_noise=0.3, depth_frames=2)
    config.optimizer.update(lr=3e-3, warmup_steps=50, weight_decay=0.1)
    config.model.state_model.update(window=5, encoder_channels=(48, 48, 64, 64), encoder_strides=(1, 1, 2, 2))
    config.model.state_model.update(dim=96, layers=1, heads=4, action_dim=16, action_layers=1, action_heads=2)
    config.model.state_model.update(grid_channels=(48, 32), body=(256, 128), embeddings=(4, 32, 8), stage_hidden=128)
    config.model.depth_head.update(width=48, blocks=1, half_blocks=1, channels=48, readout_width=48, scale=2)
    # The generator draws whichever camera it is given, so any steady error in the estimate would add up block by block.
    config.model.tracking.update(anchor_at_start=False, gain=0.3, wall_cells=64, solid_players=True)
    if preset == "tiny":
        config.update(steps=200, batch_size=8, log_every=20)
    return config
