"""Reads a training set from your own code."""

import os
import sys
from collections.abc import Iterator

import numpy as np
from absl import flags

from wc_jax.data import loader
from wc_jax.data.dataset import HELD_OUT, TRAIN, TrainingSet
from wc_jax.errors import InputError
from wc_jax.system.paths import local_path
from wc_jax.world.frames import Window


def read_windows(
    folder: str | os.PathLike, *, frames: int = 9, batch_size: int = 8, held_out: bool = False, seed: int = 0
) -> Iterator[Window]:
    """Returns an endless iterator over random batches of windows, as NumPy arrays.

    Args:
        folder: A training set from `wc-jax prepare`.
        frames: The latent frames in a window, with frame 0.
        batch_size: The windows in a batch.
        held_out: Whether they are from the held-out matches, and not the training ones.
        seed: The same seed gives the same batches.
    """
    if frames < 2 or batch_size < 1 or seed < 0:
        raise InputError("frames must be at least 2, batch_size at least 1 and seed at least 0; raise them")
    loader.require_frames("frames", frames)
    flags.FLAGS.mark_as_parsed()  # Grain reads flags of its own.
    split = TrainingSet.open(local_path(os.fspath(folder))).split(HELD_OUT if held_out else TRAIN)
    sampler = loader.windows(split, np.ones(len(split.clips)), frames=frames)
    return loader.batches(lambda _: sampler, 0, stop=sys.maxsize // 2 // batch_size, seed=seed, rows=range(batch_size))
