"""Batches of windows from a training set. A batch depends only on the seed and the step."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grain
import jax
import numpy as np

from data_pipeline.clips import CLIP_FRAMES, DEPTH_SCALE, Clip
from data_pipeline.dataset import Split
from wc_jax.client.window import remembered
from wc_jax.errors import InputError
from wc_jax.game import BLOCK, VIDEO_PER_LATENT
from wc_jax.training.batches import MemoryWindow, Strips
from wc_jax.training.heads import Example
from wc_jax.world.frames import Window, take

Draw = Callable[[np.random.Generator, int], Any]
"""Makes one view of a sample. All its views get the same random numbers."""


def cut_window(clip: Clip, first: int, start: int, frames: int) -> Window:
    """Frame `first` of the clip as a window's frame 0, followed by the frames from `start` on."""
    window = take(clip.frames, np.array([first, *range(start, start + frames - 1)]))
    window = window.replace(latents=window.latents.astype(np.float32))
    # Frame 0 stands for one video frame, which its rows repeat.
    if clip.stills is not None:
        window.latents[0] = clip.stills[first]
    for rows in (window.controls.buttons, window.controls.turns, window.controls.weapon):
        rows[0] = rows[0, -1]
    substeps = window.players.substeps
    substeps[0] = np.tile(substeps[0, :, -substeps.shape[2] // VIDEO_PER_LATENT :], (1, VIDEO_PER_LATENT, 1))
    return Window(clip.seat, window)


def require_frames(key: str, frames: int) -> None:
    if frames > CLIP_FRAMES:
        raise InputError(f"{key}: a training set's clips have {CLIP_FRAMES} frames; choose no more than that")


def _picker(weights: np.ndarray) -> Callable[[np.random.Generator], int]:
    bounds = np.cumsum(weights, dtype=np.float64)
    return lambda rng: int(np.searchsorted(bounds, rng.random() * bounds[-1], side="right"))


def _draw_start(rng: np.random.Generator, frames: int) -> int:
    return int(rng.integers(1, CLIP_FRAMES - frames + 2))


def _cut_at_random(rng: np.random.Generator, clip: Clip, frames: int, detach: float) -> Window:
    start, detached = _draw_start(rng, frames), rng.random() < detach
    first = int(rng.integers(start)) if detached else start - 1
    if clip.stills is None:  # Only the clip's own frame 0 was encoded alone.
        first, start = 0, start if detached else 1
    return cut_window(clip, first, start, frames)


def windows(split: Split, weights: np.ndarray, frames: int, detach: float = 0.0) -> Draw:
    """With probability `detach`, frame 0 comes from anywhere earlier, as it does for a client well into a round."""
    pick = _picker(weights)
    return lambda rng, _: _cut_at_random(rng, split.clips[pick(rng)], frames, detach)


def strips(draw: Draw, count: int) -> Draw:
    return lambda rng, view: Strips(jax.tree.map(lambda *x: np.stack(x), *(draw(rng, view) for _ in range(count))))


def joint_windows(split: Split, weights: np.ndarray, frames: int, detach: float, views: int) -> Draw:
    """Windows of `views` players over the same frames."""
    moments = split.index.moment
    _, group, sizes = np.unique(moments, return_inverse=True, return_counts=True)
    if sizes.max() < views:
        raise InputError(f"config.model.generator.views: no {views} clips show the same seconds; lower it, or add data")
    pick = _picker(weights * (sizes[group] >= views))

    def draw(rng: np.random.Generator, view: int) -> Window:
        together = rng.permutation(np.flatnonzero(moments == moments[pick(rng)]))
        return _cut_at_random(rng, split.clips[int(together[view])], frames, detach)

    return draw


def memory_windows(split: Split, weights: np.ndarray, kind: int, recent: int, first_target: int) -> Draw:
    """Windows whose target starts at frame `first_target` or later, with the block that `prepare` chose for it."""
    allowed = 1 + BLOCK * np.arange(split.index.has_memory.shape[2]) >= first_target
    usable = (split.index.has_memory[:, kind] & allowed).any(1)
    if not usable.any():
        raise InputError("config.memory.share: no clip has a teammate's block to remember; set it to 0, or add data")
    pick = _picker(weights * usable)

    def draw(rng: np.random.Generator, _: int) -> MemoryWindow:
        index = pick(rng)
        clip = split.clips[index]
        block = _picker(clip.choices.mask[kind].sum((1, 2, 3)) * allowed)(rng)
        choice = take(clip.choices, (kind, block))
        source = split.clips[index + int(choice.source)]
        frames = take(source.frames, slice(choice.start, choice.start + BLOCK))
        memory = remembered(frames.replace(latents=frames.latents.astype(np.float32)), source.seat.slot)
        return MemoryWindow(cut_window(clip, 0, 1 + BLOCK * block - recent, 1 + recent + BLOCK), memory, choice.mask)

    return draw


def examples(split: Split, frames: int, depth_scale: int) -> Draw:
    """Windows with their depth. Half start from a still, as a round does, and half in mid-video, as later ones do."""

    def draw(rng: np.random.Generator, _: int) -> Example:
        clip, start = split.clips[int(rng.integers(len(split.clips)))], _draw_start(rng, frames)
        window = cut_window(clip, start - 1, start, frames)
        depth = clip.depth[start - 1 : start - 1 + frames].astype(np.float32)
        if start > 1 and (rng.random() < 0.5 or clip.stills is None):
            window.frames.latents[0] = clip.frames.latents[start - 1]
        else:
            depth[0] = depth[0, -1]
        k = DEPTH_SCALE // depth_scale
        cells = depth.reshape(*depth.shape[:2], depth.shape[2] // k, k, depth.shape[3] // k, k)
        return Example(window, 1 / (1 / cells).mean((3, 5)))  # On a plane, the depth at the larger cell's centre.

    return draw


def batches(
    draw_at: Callable[[int], Draw], seed: int, rows: Sequence[int], start: int, stop: int, samples: int = sys.maxsize
) -> Iterator[Any]:
    """These `rows` of batches number `start` to `stop - 1`, each from the `Draw` for its number.

    The rows after the first `samples` are further views of those.
    """

    def batch(step: int) -> Any:
        made = [draw_at(step)(np.random.default_rng([seed, step, row % samples]), row // samples) for row in rows]
        return jax.tree.map(lambda *x: np.stack(x), *made)

    if start >= stop:
        return iter(())
    steps = grain.MapDataset.range(start, stop).map(batch)
    return iter(steps.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)))
