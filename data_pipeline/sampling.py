"""Which windows each step of a stage trains on."""

import functools
import hashlib

import numpy as np

from data_pipeline import dataset, loader, memory
from data_pipeline.dataset import Split, TrainingSet
from data_pipeline.index import balanced_weights
from wc_jax.errors import InputError
from wc_jax.game import BLOCK
from wc_jax.training.batches import BatchSource
from wc_jax.training.config import FlowConfig, StageConfig
from wc_jax.world.frames import Window

_SAMPLES = 4


def is_memory_step(seed: int, step: int, share: float) -> bool:
    """The authors' draw, which is one for the whole batch."""
    digest = hashlib.blake2b(f"worldplay-windowout:{seed}:{step}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) / 2**64 < share


def _memory_draw(
    config: FlowConfig, made: memory.Search, split: Split, weights: np.ndarray, recent: int
) -> loader.Draw:
    loader.require_frames("config.memory.recent", recent + 1 + 2 * BLOCK)
    # A bidirectional stage noises the recent frames, so they show nothing.
    kind = memory.AFTER_RECENT if config.stage == 3 and recent else memory.AFTER_FRAME_0
    wanted = memory.Search(recent if kind == memory.AFTER_RECENT else made.recent, config.model.generator.patch)
    if wanted != made:
        raise InputError(
            f"config.data: its memory blocks are for {made.recent} recent frames and patches of {made.patch}, not "
            f"{wanted.recent} and {wanted.patch}; prepare it with --recent {wanted.recent} --patch {wanted.patch}"
        )
    first_target = 1 + max(recent + BLOCK, BLOCK * config.model.sampling.opening_blocks)
    return loader.memory_windows(split, weights, kind, recent, first_target)


def _ordinary(config: StageConfig, split: Split, weights: np.ndarray, frames: int, detach: float) -> loader.Draw:
    if (views := config.model.generator.views) > 1:
        return loader.joint_windows(split, weights, frames, detach, views)
    return loader.windows(split, weights, frames, detach)


def stage_batches(config: StageConfig, data: TrainingSet, rows: list[int], count: int, stream: int = 0) -> BatchSource:
    """These `rows` of `count` batches: short windows first, then full ones."""
    loader.require_frames("config.frames", config.frames)
    split, switch = data.split(dataset.TRAIN), round(config.short_share * count)
    weights = balanced_weights(split.index) if config.weighted_clips else np.ones(len(split.clips))
    ordinary = [_ordinary(config, split, weights, frames, config.detach_first) for frames in (1 + BLOCK, config.frames)]
    if isinstance(config, FlowConfig) and config.strips > 1:
        if (columns := data.autoencoder.config.latent_shape[1] // config.model.generator.patch) % config.strips:
            raise InputError(
                f"config.strips: {config.strips} does not divide {columns} columns of tokens; choose a divisor"
            )
        ordinary[0] = loader.strips(ordinary[0], config.strips)
    share, remembering = 0.0, []
    if isinstance(config, FlowConfig) and (share := config.memory.share):
        draw = functools.partial(_memory_draw, config, data.manifest.memory, split, weights)
        remembering = [draw(0), draw(config.memory.recent)]

    def draw_at(step: int) -> loader.Draw:
        return (remembering if is_memory_step(config.seed, step, share) else ordinary)[step >= switch]

    samples = config.batch_size // config.model.generator.views
    return functools.partial(loader.batches, draw_at, 2 * config.seed + stream, rows, stop=count, samples=samples)


def sample_batch(config: StageConfig, data: TrainingSet) -> Window:
    """The windows of the sample videos, which are held out if the set has any."""
    split = data.split(dataset.HELD_OUT if data.manifest.parts[dataset.HELD_OUT] else dataset.TRAIN)
    draw, views = _ordinary(config, split, np.ones(len(split.clips)), config.frames, 0), config.model.generator.views
    samples = max(_SAMPLES // views, 1)
    return next(loader.batches(lambda _: draw, 0, range(samples * views), 0, 1, samples))
