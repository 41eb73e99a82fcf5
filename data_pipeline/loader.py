"""Batches of windows from a training set. A batch depends only on the seed and the step."""

from collections.abc import Callable, Iterator
from typing import Any

import grain
import jax
import numpy as np

from data_pipeline.clips import CLIP_FRAMES, DEPTH_SCALE, Clip
from wc_jax.errors import InputError
from wc_jax.game import VIDEO_PER_LATENT
from wc_jax.training.heads import Example
from wc_jax.world.frames import Window, take


def cut_window(clip: Clip, first: int, start: int, frames: int) -> Window:
    """Frame `first` of the clip as a window's frame 0, followed by the frames from `start` on."""
    window = take(clip.frames, np.array([first, *range(start, start + frames - 1)]))
    window = window.replace(latents=window.latents.astype(np.float32))
    # Frame 0 stands for one video frame, which its rows repeat.
    window.latents[0] = clip.stills[first]
    for rows in (window.controls.buttons, window.controls.turns, window.controls.weapon):
        rows[0] = rows[0, -1]
    substeps = window.players.substeps
    substeps[0] = np.tile(substeps[0, :, -substeps.shape[2] // VIDEO_PER_LATENT :], (1, VIDEO_PER_LATENT, 1))
    return Window(clip.seat, window)


def require_frames(key: str, frames: int) -> None:
    if frames > CLIP_FRAMES:
        raise InputError(f"{key}: a training set's clips have {CLIP_FRAMES} frames; choose no more than that")


def _draw_start(rng: np.random.Generator, frames: int) -> int:
    return int(rng.integers(1, CLIP_FRAMES - frames + 2))


def draw_window(clip: Clip, rng: np.random.Generator, frames: int, detach: float = 0.0) -> Window:
    """With probability `detach`, frame 0 comes from anywhere earlier, as it does for a client well into a round."""
    start = _draw_start(rng, frames)
    first = int(rng.integers(start)) if rng.random() < detach else start - 1
    return cut_window(clip, first, start, frames)


def draw_example(clip: Clip, rng: np.random.Generator, frames: int, depth_scale: int) -> Example:
    """A window with its depth. Half start from a still, as a round does, and half in mid-video, as later windows do."""
    start = _draw_start(rng, frames)
    window = cut_window(clip, start - 1, start, frames)
    depth = clip.depth[start - 1 : start - 1 + frames].astype(np.float32)
    if rng.random() < 0.5:
        window.frames.latents[0] = clip.frames.latents[start - 1]
    else:
        depth[0] = depth[0, -1]
    k = DEPTH_SCALE // depth_scale
    cells = depth.reshape(*depth.shape[:2], depth.shape[2] // k, k, depth.shape[3] // k, k)
    return Example(window, 1 / (1 / cells).mean((3, 5)))  # On a plane, that is the depth at the larger cell's centre.


def batches(clips: grain.MapDataset, seed: int, size: int, draw: Callable, start: int, stop: int) -> Iterator[Any]:
    """Batches number `start` to `stop - 1` of an endless sequence that is shuffled anew in each epoch.

    `draw` makes a sample of a clip and a random generator.
    """
    samples = clips.seed(seed).shuffle().repeat().random_map(draw)
    chosen = samples.batch(size, batch_fn=lambda rows: jax.tree.map(lambda *x: np.stack(x), *rows))[start:stop]
    return iter(chosen.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)))
