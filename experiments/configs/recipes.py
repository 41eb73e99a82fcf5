"""The changes that turn a stage's `paper` config into its `paper_lora` and its `mini`."""

import dataclasses

from ml_collections import ConfigDict

from wc_jax.models.presets import MODELS
from wc_jax.training import config_files
from wc_jax.training.config import OptimizerConfig

LARGE_RATE = 0.3
"""The learning rates of `mini_gpu`, as a share of `mini`'s."""


def with_lora(config: ConfigDict, *, steps: int) -> ConfigDict:
    """Turns a paper's config into one that trains adapters on one GPU, in place, and returns it."""
    config.lora.update(rank=32, also_trains=("state_injector",))
    config.update(steps=steps, batch_size=4)
    config.optimizer.update(lr=1e-4, b1=0.9, warmup_steps=20, clip="global")
    config.optimizer.module_lrs.update(dict.fromkeys(config.optimizer.module_lrs, 0.0))
    config.ema.update(decay=0.99, start=50)
    return config


def in_miniature(config: ConfigDict, preset: str, *, steps: int, rate: float = 1.0) -> ConfigDict:
    """Turns a paper's config into that of a `mini` preset, in place, and returns it.

    The losses and the share of memory windows stay the paper's. The model, the windows' length and the optimizer
    change, and the optimizer's learning rates are multiplied by `rate`. `mini_gpu` takes ten times the `steps`.
    """
    model = MODELS[preset]
    is_large = preset == "mini_gpu"
    rate *= LARGE_RATE if is_large else 1
    optimizer = OptimizerConfig(3e-3 * rate, muon_lr=1e-2 * rate, b1=0.9, b2=0.99, warmup_steps=100, decay_share=0.5)
    optimizer = dataclasses.replace(optimizer, muon_modules=("blocks", "ray_embedding"))  # The rays' MLP holds the map.
    config.model = config_files.model_of(preset)
    config.optimizer.update(dataclasses.asdict(optimizer))
    # A window is far shorter than a round, so its frame 0 is often an earlier one, as it is for a client.
    config.update(frames=1 + model.sampling.recent + model.block, detach_first=0.5)
    config.update(steps=steps * (10 if is_large else 1), batch_size=32, keep_steps=())
    config.accumulate = 16 if is_large else 4  # For a card of 24 GB. A CPU is fastest on eight windows at a time.
    config.update(log_every=20, validate_every=500, val_batches=4, checkpoint_every=100, sample_every=2000)
    config.update(synthetic_game="deathmatch-320" if is_large else "deathmatch")
    config.update(init="", data="" if is_large else "shipped:mini/rounds")
    config.memory.recent = model.sampling.recent
    if config.stage < 4:
        config.ema.decay = 0.0  # The rates fall to zero, which leaves nothing to average.
    return config
