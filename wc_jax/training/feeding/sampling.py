"""Chooses the windows on which each step of a stage trains."""

import functools
import hashlib

import numpy as np

from wc_jax.data import clips, dataset, loader
from wc_jax.data.dataset import Split, TrainingSet
from wc_jax.data.index import balanced_weights
from wc_jax.errors import InputError
from wc_jax.training.config import StageConfig
from wc_jax.training.feeding.batches import BatchSource
from wc_jax.world.frames import Window, take


def is_memory_step(seed: int, step: int, share: float) -> bool:
    """Returns whether the whole batch of `step` has memory windows. The draw is the one in the authors' code."""
    digest = hashlib.blake2b(f"worldplay-windowout:{seed}:{step}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) / 2**64 < share


def _memory_sampler(
    config: StageConfig, made: clips.MemorySearch, split: Split, weights: np.ndarray, recent: int
) -> loader.Sampler:
    block = config.model.block
    loader.require_frames("config.memory.recent", recent + 1 + 2 * block)
    # A bidirectional stage noises the recent frames, so only frame 0 counts as seen.
    kind = clips.AFTER_RECENT if config.stage >= 3 and recent else clips.AFTER_FRAME_0
    wanted = clips.MemorySearch(
        recent if kind == clips.AFTER_RECENT else made.recent, config.model.generator.patch, block
    )
    if wanted != made:
        raise InputError(
            f"config.data: its memory blocks are for {made.recent} recent frames, patches of {made.patch} and blocks "
            f"of {made.block}; prepare it with --recent {wanted.recent} --patch {wanted.patch} --block {block}"
        )
    first_target = 1 + max(recent + block, block * config.model.sampling.opening_blocks)
    return loader.memory_windows(split, weights, kind=kind, block=block, recent=recent, first_target=first_target)


def _ordinary(config: StageConfig, split: Split, weights: np.ndarray, frames: int, detach: float) -> loader.Sampler:
    """Returns a sampler of windows of `frames` latent frames that have no memory block."""
    if (views := config.model.generator.views) > 1:
        return loader.joint_windows(split, weights, frames=frames, detach=detach, views=views)
    return loader.windows(split, weights, frames=frames, detach=detach)


def _kind(config: StageConfig, count: int, number: int) -> tuple[bool, bool]:
    """Returns whether batch `number` of `count` has memory windows, and whether its windows have their full length."""
    return is_memory_step(config.seed, number, config.memory.share), number >= round(config.short_share * count)


def first_of_each_kind(config: StageConfig, count: int) -> list[int]:
    """Returns the number of the first batch of each shape, among a run's `count` batches."""
    return sorted({_kind(config, count, number): number for number in reversed(range(count))}.values())


def stage_batches(
    config: StageConfig, data: TrainingSet, rows: list[int], count: int, *, stream: int = 0, workers: int = 0
) -> BatchSource:
    """Returns the source of these `rows` of a stage's `count` batches, with short windows before full ones.

    Each `stream`, 0 or 1, has a seed of its own, so that stage 4's student and critic see different windows.
    """
    loader.require_frames("config.frames", config.frames)
    loader.require_frames("config.frames plus config.lead_frames", config.loaded_frames)
    split = data.split(dataset.TRAIN)
    weights = balanced_weights(split.index) if config.weighted_clips else np.ones(len(split.clips))
    lengths = 1 + config.model.block, config.loaded_frames
    ordinary = [_ordinary(config, split, weights, frames, config.detach_first) for frames in lengths]
    with_memory = []
    if config.memory.share:
        sampler = functools.partial(_memory_sampler, config, data.manifest.memory, split, weights)
        with_memory = [sampler(0), sampler(config.memory.recent)]

    def sampler_at(step: int) -> loader.Sampler:
        has_memory, is_long = _kind(config, count, step)
        short, full = with_memory if has_memory else ordinary
        return full if is_long else short

    samples = config.batch_size // config.model.generator.views
    seed = 2 * config.seed + stream
    return functools.partial(
        loader.batches, sampler_at, seed=seed, rows=rows, stop=count, samples=samples, workers=workers
    )


def held_out_batches(config: StageConfig, split: Split, rows: list[int]) -> BatchSource:
    """Returns the source of these `rows` of the batches for validation and sample videos. It ignores the seed.

    Stage 4 gets as much of each clip as fills whole blocks, because a student drifts only after a while.
    """
    whole_clip = clips.CLIP_FRAMES - (clips.CLIP_FRAMES - 1) % config.model.block
    frames = whole_clip if config.stage == 4 else config.last_frames
    sampler = _ordinary(config, split, np.ones(len(split.clips)), frames, 0)
    samples = config.batch_size // config.model.generator.views
    return functools.partial(
        loader.batches, lambda _: sampler, seed=0, rows=rows, stop=config.val_batches, samples=samples
    )


def standing_still(batch: Window, frames: int) -> Window:
    """Returns windows of so many latent `frames`, in which all players stay as they are in frame 0 of the `batch`."""
    held = take(batch.frames, np.s_[:, [0] * frames])
    for inputs in (held.controls.buttons, held.controls.turns, held.players.ticks.buttons, held.players.ticks.turn):
        inputs[:] = 0
    return batch.replace(frames=held)
