"""Batches of windows from a training set. A batch depends only on the seed and the step."""

from collections.abc import Iterator

import grain
import jax
import numpy as np

from data_pipeline.clips import CLIP_FRAMES, Clip
from wc_jax.game import VIDEO_PER_LATENT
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


def draw_window(clip: Clip, rng: np.random.Generator, frames: int, detach: float) -> Window:
    """With probability `detach`, frame 0 comes from anywhere earlier, as it does for a client well into a round."""
    start = int(rng.integers(1, CLIP_FRAMES - frames + 2))
    first = int(rng.integers(start)) if rng.random() < detach else start - 1
    return cut_window(clip, first, start, frames)


def stack(windows: list[Window]) -> Window:
    return jax.tree.map(lambda *rows: np.stack(rows), *windows)


def batches(
    clips: grain.MapDataset, seed: int, size: int, frames: int, detach: float, start: int, stop: int
) -> Iterator[Window]:
    """Batches number `start` to `stop - 1` of an endless sequence that is shuffled anew in each epoch."""
    windows = clips.seed(seed).shuffle().repeat().random_map(lambda clip, rng: draw_window(clip, rng, frames, detach))
    chosen = windows.batch(size, batch_fn=stack)[start:stop]
    return iter(chosen.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)))
