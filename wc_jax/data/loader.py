"""Loading batches of windows from a training set. A batch depends only on the seed and the step."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence

import grain
import jax
import numpy as np
from jaxtyping import PyTree

from wc_jax.client.window import memory_block
from wc_jax.data.clips import CLIP_FRAMES, DEPTH_SCALE, Clip
from wc_jax.data.dataset import Split
from wc_jax.data.examples import DepthWindow, MemoryWindow
from wc_jax.errors import InputError
from wc_jax.system import machine
from wc_jax.world.frames import Window, stack, take

_THREADS = 16  # Each reads and cuts one example at a time, so that slow storage is read in parallel.
_BATCHES_AHEAD = 2
_EXAMPLES_PER_SECOND = 500  # About what one process loads of a small model's. Python lets only one of its threads run.
_SPARE_CORES = 2  # For the training loop.

Sampler = Callable[[np.random.Generator, int], PyTree]
"""A function that makes an example from a random generator and the index of a view.

Only `joint_windows` has several views of a sample. They all get the same random numbers.
"""


def cut_window(clip: Clip, *, first: int, start: int, frames: int) -> Window:
    """Returns a window of `frames` latent frames: the clip's frame `first`, and then its frames from `start` on."""
    window = take(clip.frames, np.array([first, *range(start, start + frames - 1)]))
    window = window.replace(latents=window.latents.astype(np.float32))
    # Latent frame 0 stands for a single video frame, so it is encoded alone and its controls repeat that frame's.
    if clip.stills is not None:
        window.latents[0] = clip.stills[first]
    for rows in (window.controls.buttons, window.controls.turns, window.controls.weapon):
        rows[0] = rows[0, -1]
    stride = window.controls.weapon.shape[1]
    for ticks in jax.tree.leaves(window.players.ticks):
        ticks[0] = np.concatenate([ticks[0, :, -ticks.shape[2] // stride :]] * stride, 1)
    return Window(clip.info, window)


def require_frames(key: str, frames: int) -> None:
    """Raises an error that names the config `key` if a window of `frames` latent frames does not fit in a clip."""
    if frames > CLIP_FRAMES:
        raise InputError(f"{key}: a training set's clips have {CLIP_FRAMES} frames; choose no more than that")


def _picker(weights: np.ndarray) -> Callable[[np.random.Generator], int]:
    """Returns a function that draws an index with a probability proportional to its weight."""
    bounds = np.cumsum(weights, dtype=np.float64)
    return lambda rng: int(np.searchsorted(bounds, rng.random() * bounds[-1], side="right"))


def _draw_start(rng: np.random.Generator, frames: int) -> int:
    """Draws the frame of a clip that becomes frame 1 of a window of `frames` latent frames."""
    return int(rng.integers(1, CLIP_FRAMES - frames + 2))


def _cut_at_random(rng: np.random.Generator, clip: Clip, frames: int, detach: float) -> Window:
    """Returns a random window of a clip. With probability `detach`, its frame 0 is any frame before the others."""
    start = _draw_start(rng, frames)
    detached = rng.random() < detach
    first = int(rng.integers(start)) if detached else start - 1
    if clip.stills is None:  # Only the clip's own frame 0 was encoded alone.
        first = 0
        start = start if detached else 1
    return cut_window(clip, first=first, start=start, frames=frames)


def windows(split: Split, weights: np.ndarray, *, frames: int, detach: float = 0.0) -> Sampler:
    """Returns a sampler of windows of `frames` latent frames, from clips that are drawn by their `weights`.

    With probability `detach`, frame 0 comes from anywhere earlier, as it does for a client well into a round.
    """
    pick = _picker(weights)
    return lambda rng, _: _cut_at_random(rng, split.clips[pick(rng)], frames, detach)


def joint_windows(split: Split, weights: np.ndarray, *, frames: int, detach: float, views: int) -> Sampler:
    """Returns a sampler like `windows`, whose `views` views of a sample show different players over the same frames."""
    moments = split.index.moment
    _, group, sizes = np.unique(moments, return_inverse=True, return_counts=True)
    if sizes.max() < views:
        raise InputError(f"config.model.generator.views: no {views} clips show the same seconds; lower it, or add data")
    pick = _picker(weights * (sizes[group] >= views))

    def draw(rng: np.random.Generator, view: int) -> Window:
        together = rng.permutation(np.flatnonzero(moments == moments[pick(rng)]))
        return _cut_at_random(rng, split.clips[int(together[view])], frames, detach)

    return draw


def memory_windows(
    split: Split, weights: np.ndarray, *, kind: int, block: int, recent: int, first_target: int
) -> Sampler:
    """Returns a sampler of windows that come with the memory block that `wc-jax prepare` chose for their target.

    A window holds frame 0, `recent` latent frames and the target of `block` frames, which starts at frame
    `first_target` of its clip or later. `kind` is `AFTER_FRAME_0` or `AFTER_RECENT`.
    """
    allowed = 1 + block * np.arange(split.index.has_memory.shape[2]) >= first_target
    usable = (split.index.has_memory[:, kind] & allowed).any(1)
    if not usable.any():
        raise InputError("config.memory.share: no clip has a teammate's block to remember; set it to 0, or add data")
    pick = _picker(weights * usable)

    def draw(rng: np.random.Generator, _: int) -> MemoryWindow:
        index = pick(rng)
        clip = split.clips[index]
        target = _picker(clip.choices.mask[kind].sum((1, 2, 3)) * allowed)(rng)
        choice = take(clip.choices, (kind, target))
        source = split.clips[index + int(choice.source)]
        frames = take(source.frames, slice(choice.start, choice.start + block))
        memory = memory_block(frames.replace(latents=frames.latents.astype(np.float32)), source.info.slot)
        window = cut_window(clip, first=0, start=1 + block * target - recent, frames=1 + recent + block)
        return MemoryWindow(window, memory, choice.mask)

    return draw


def depth_windows(split: Split, *, frames: int, depth_scale: int) -> Sampler:
    """Returns a sampler of windows with their depth, at `depth_scale` cells along the side of a latent cell.

    Half start from a video frame that is encoded alone, as a round does, and half in mid-video, as later windows do. In
    a clip without stills, only a window at the clip's start is of the first kind.
    """

    def draw(rng: np.random.Generator, _: int) -> DepthWindow:
        clip = split.clips[int(rng.integers(len(split.clips)))]
        start = _draw_start(rng, frames)
        window = cut_window(clip, first=start - 1, start=start, frames=frames)
        depth = clip.depth[start - 1 : start - 1 + frames].astype(np.float32)
        if start > 1 and (rng.random() < 0.5 or clip.stills is None):
            window.frames.latents[0] = clip.frames.latents[start - 1]
        else:
            depth[0] = depth[0, -1]
        k = DEPTH_SCALE // depth_scale
        cells = depth.reshape(*depth.shape[:2], depth.shape[2] // k, k, depth.shape[3] // k, k)
        # On a plane, the harmonic mean is the depth at the centre of the larger cell.
        return DepthWindow(window, 1 / (1 / cells).mean((3, 5)))

    return draw


def workers_for(examples_per_second: float) -> int:
    """Returns the processes that it takes to load at that rate, as far as there are cores for them."""
    wanted = min(math.ceil(examples_per_second / _EXAMPLES_PER_SECOND), machine.usable_cores() - _SPARE_CORES)
    return wanted if wanted > 1 else 0


def batches(
    sampler_at: Callable[[int], Sampler],
    start: int,
    *,
    stop: int,
    seed: int,
    rows: Sequence[int],
    samples: int = sys.maxsize,
    workers: int = 0,
) -> Iterator[PyTree]:
    """Returns an iterator over some `rows` of the batches with the numbers `start` to `stop - 1`.

    Args:
        sampler_at: Returns the sampler of a batch, given the batch's number.
        start: The number of the first batch.
        stop: The number after the last.
        seed: With the batch's number and the row, this decides an example.
        rows: The rows of each batch to load, which are usually this host's.
        samples: The number of different samples in a batch. Any later rows are further views of them.
        workers: The processes that take turns to load a batch. With 0, threads of this process load the examples.
    """

    def example(index: int) -> PyTree:
        number, place = divmod(index, len(rows))
        view, sample = divmod(rows[place], samples)
        return sampler_at(number)(np.random.default_rng([seed, number, sample]), view)

    def batch(number: int) -> PyTree:
        return stack(map(example, range(number * len(rows), (number + 1) * len(rows))))

    if start >= stop:
        return iter(())
    if workers:
        whole = grain.MapDataset.range(start, stop).map(batch).to_iter_dataset(grain.ReadOptions(0, 0))
        return iter(whole.mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=1)))
    examples = grain.MapDataset.range(start * len(rows), stop * len(rows)).map(example)
    in_parallel = grain.ReadOptions(_THREADS, prefetch_buffer_size=max(_THREADS, _BATCHES_AHEAD * len(rows)))
    loaded = examples.to_iter_dataset(in_parallel).batch(len(rows), batch_fn=stack)
    return iter(grain.experimental.ThreadPrefetchIterDataset(loaded, prefetch_buffer_size=1))
