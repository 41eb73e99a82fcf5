"""The kinds of training example, besides a plain `Window`. A batch has B in front of every array."""

from typing import NamedTuple

from wc_jax.arrays import Array
from wc_jax.client.window import MemoryBlock
from wc_jax.world.frames import Window


class MemoryWindow(NamedTuple):
    """A window with a teammate's block as its memory."""

    window: Window  # Frame 0, the recent frames and the target.
    memory: MemoryBlock
    mask: Array  # [K, h, w]: the target's tokens that only the memory shows


class DepthWindow(NamedTuple):
    """A window with the depth of its map, for the state model and the depth head."""

    window: Window
    depth: Array  # [F, V, rows, columns]
