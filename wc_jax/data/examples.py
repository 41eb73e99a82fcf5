"""The kinds of training example, besides a plain `Window`. A batch has B in front of every array."""

from typing import NamedTuple

from jaxtyping import Bool, Float

from wc_jax.arrays import Array
from wc_jax.client.window import MemoryBlock, memory_frames
from wc_jax.world.frames import Window, concatenate, take


class MemoryWindow(NamedTuple):
    """A window with a teammate's block as its memory."""

    window: Window  # Frame 0, the recent frames and the target.
    memory: MemoryBlock
    mask: Bool[Array, "K h w"]  # The target's tokens that only the memory shows.

    def joined(self) -> Window:
        """Returns the window of one example, with its memory block inserted after frame 0."""
        first = take(self.window.frames, slice(1))
        rest = take(self.window.frames, slice(1, None))
        memory = memory_frames(first, self.window.info.slot, self.memory)
        return self.window.replace(frames=concatenate(first, memory, rest))


Batch = Window | MemoryWindow
"""What a generator trains on in one step."""


class DepthWindow(NamedTuple):
    """A window with the depth of its map, for the state model and the depth head."""

    window: Window
    depth: Float[Array, "F V rows columns"]
