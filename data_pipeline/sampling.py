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


def _kind(config: StageConfig, count: int, number: int) -> tuple[bool, bool]:
    """Returns whether batch `number` of `count` has memory windows, and whether its windows have their full length."""
    share = config.memory.share if isinstance(config, FlowConfig) else 0.0
    return is_memory_step(config.seed, number, share), number >= round(config.short_share * count)


def first_of_each_kind(config: StageConfig, count: int) -> list[int]:
    """Returns the numbers of those among `count` batches that have a new shape."""
    return sorted({_kind(config, count, number): number for number in reversed(range(count))}.values())


def stage_batches(config: StageConfig, data: TrainingSet, rows: list[int], count: int, stream: int = 0) -> BatchSource:
    """These `rows` of `count` batches: short windows first, then full ones."""
    loader.require_frames("config.frames", config.frames)
    split = data.split(dataset.TRAIN)
    weights = balanced_weights(split.index) if config.weighted_clips else np.ones(len(split.clips))
    ordinary = [_ordinary(config, split, weights, frames, config.detach_first) for frames in (1 + BLOCK, config.frames)]
    if isinstance(config, FlowConfig) and config.strips > 1:
        if (columns := data.autoencoder.config.latent_shape[1] // config.model.generator.patch) % config.strips:
            raise InputError(
                f"config.strips: {config.strips} does not divide {columns} columns of tokens; choose a divisor"
            )
        ordinary[0] = loader.strips(ordinary[0], config.strips)
    remembering = []
    if isinstance(config, FlowConfig) and config.memory.share:
        draw = functools.partial(_memory_draw, config, data.manifest.memory, split, weights)
        remembering = [draw(0), draw(config.memory.recent)]

    def draw_at(step: int) -> loader.Draw:
        has_memory, is_long = _kind(config, count, step)
        return (remembering if has_memory else ordinary)[is_long]

    samples = config.batch_size // config.model.generator.views
    return functools.partial(loader.batches, draw_at, 2 * config.seed + stream, rows, stop=count, samples=samples)


def held_out_batches(config: StageConfig, split: Split, rows: list[int]) -> BatchSource:
    """These `rows` of the batches of validation and of the sample videos, which are the same for every seed."""
    draw = _ordinary(config, split, np.ones(len(split.clips)), config.last_frames, 0)
    samples = config.batch_size // config.model.generator.views
    return functools.partial(loader.batches, lambda _: draw, 0, rows, stop=config.val_batches, samples=samples)
