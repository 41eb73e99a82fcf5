"""A cache of the predicted depth of a client's recent frames.

The depth head reads a triple: a frame with its two neighbours. At either end of a call, the frame stands in for the
neighbour that it lacks. The released code calls the head anew for each use, on 35 frames a block. Those hold just six
new triples, which are computed once and kept here.
"""

from collections.abc import Callable

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from wc_jax.models.state.depth_head import neighbour_indices

DepthOf = Callable[[jax.Array, np.ndarray], jax.Array]
"""A function from latent frames and triples [n, 3] of their indices to depth [n, V, rows, columns]."""


def _new_triples(block: int) -> np.ndarray:
    """Returns the triples that a block adds. Frames 0 and 1 are the last two before it. For frames 2 to 5 they are:

    (0 1 2)                   the old last frame, now with its real successor
    (1 2 3) (2 3 4) (3 4 5)   the block's frames
    (4 5 5)                   its last frame, which has no successor yet
    (2 2 3)                   its first frame, as the start of a call
    """
    return np.concatenate([neighbour_indices(2 + block)[1:], 2 + neighbour_indices(block)[:1]])


class DepthCache(flax.struct.PyTreeNode):
    """The depth of a client's recent frames and of frame 0. Copies of frame 0 fill the room that is not used yet."""

    recent: Float[jax.Array, "F V rows columns"]  # Read with the frame before them.
    starts: jax.Array  # The first frame of each recent block, read without the frame before it.
    first: Float[jax.Array, "2 V rows columns"]  # Frame 0 read alone, and read with frame 1.
    latents: jax.Array  # The last two latent frames.
    count: jax.Array  # The number of frames after frame 0 so far.

    @classmethod
    def start(cls, depth_of: DepthOf, latents: jax.Array, *, recent: int, block: int) -> "DepthCache":
        """Returns the cache at frame 0, whose `latents` are [1, H, W, C], with room for `recent` frames."""
        depth = depth_of(latents, neighbour_indices(1))
        frames, starts, first = (jnp.repeat(depth, count, 0) for count in (recent, recent // block, 2))
        return cls(frames, starts, first, jnp.repeat(latents, 2, 0), jnp.zeros((), int))

    def add(self, depth_of: DepthOf, block: jax.Array) -> "DepthCache":
        """Returns the cache after a `block` of latents [K, H, W, C]."""
        latents = jnp.concatenate([self.latents, block])
        new = depth_of(latents, _new_triples(len(block)))
        return DepthCache(
            recent=jnp.concatenate([self.recent[:-1], new[:-1]])[len(block) :],
            starts=jnp.concatenate([self.starts[1:], new[-1:]]),
            first=self.first.at[1].set(jnp.where(self.count == 0, new[0], self.first[1])),
            latents=latents[-2:],
            count=self.count + len(block),
        )

    def alone(self, frames: int) -> jax.Array:
        """Returns the depth of the last `frames` frames, which are whole blocks, as if no frame came before them."""
        return self.recent[-frames:].at[0].set(self.starts[-frames * len(self.starts) // len(self.recent)])

    def seen(self, *, alone: bool = False) -> tuple[jax.Array, jax.Array]:
        """Returns the depth of frame 0 and of the recent frames, against which visibility is judged.

        With `alone`, neither is read together with the other. Frame 0 is a single video frame, so the first of its
        depth maps is repeated.
        """
        first = jnp.broadcast_to(self.first[0 if alone else 1, 0], self.first[:1].shape)
        depth = self.alone(len(self.recent)) if alone else self.recent
        is_first = jnp.arange(len(depth)) < len(depth) - self.count
        return first, jnp.where(is_first[:, None, None, None], self.first[1, 0], depth)
