"""The predicted depth of a client's recent frames.

The depth head reads a frame with its two neighbours, and at either end of a call the frame stands in for the one that
it lacks. The release calls it anew for each use, on 35 frames a block. Those hold just six new triples, which are read
once and kept here.
"""

from collections.abc import Callable

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.game import BLOCK
from wc_jax.models.depth_head import neighbour_indices

DepthOf = Callable[[jax.Array, np.ndarray], jax.Array]
"""The depth [n, 4, rows, columns] of some triples [n, 3] of latent frames."""

# Frames 0 and 1 are the last two before a block, which is frames 2 to 5. The triples are:
#   (0 1 2)                   the old last frame, now with its real successor
#   (1 2 3) (2 3 4) (3 4 5)   the block's frames
#   (4 5 5)                   its last frame, which has no successor yet
#   (2 2 3)                   its first frame, as the start of a call
_NEW = np.concatenate([neighbour_indices(2 + BLOCK)[1:], 2 + neighbour_indices(BLOCK)[:1]])


class DepthCache(flax.struct.PyTreeNode):
    """Frame 0 fills the room that is not used yet."""

    recent: jax.Array  # [F, 4, rows, columns], read with the frame before them
    starts: jax.Array  # The first frame of each recent block, read without the frame before it.
    first: jax.Array  # Frame 0: read alone, and with frame 1.
    latents: jax.Array  # The last two frames.
    count: jax.Array  # Frames after frame 0 so far.

    @classmethod
    def start(cls, depth_of: DepthOf, latents: jax.Array, recent: int) -> "DepthCache":
        depth = depth_of(latents, neighbour_indices(1))
        frames, starts, first = (jnp.repeat(depth, count, 0) for count in (recent, recent // BLOCK, 2))
        return cls(frames, starts, first, jnp.repeat(latents, 2, 0), jnp.zeros((), int))

    def add(self, depth_of: DepthOf, block: jax.Array) -> "DepthCache":
        new = depth_of(jnp.concatenate([self.latents, block]), _NEW)
        return DepthCache(
            recent=jnp.concatenate([self.recent[:-1], new[:-1]])[BLOCK:],
            starts=jnp.concatenate([self.starts[1:], new[-1:]]),
            first=self.first.at[1].set(jnp.where(self.count == 0, new[0], self.first[1])),
            latents=block[-2:],
            count=self.count + BLOCK,
        )

    def alone(self, frames: int) -> jax.Array:
        """As one call on just the last `frames`, which are whole blocks, would give them."""
        return self.recent[-frames:].at[0].set(self.starts[-frames // BLOCK])

    def of_first(self, opening: bool) -> jax.Array:
        """Frame 0 is one video frame, which has the first channel."""
        return jnp.broadcast_to(self.first[int(not opening), 0], self.first[:1].shape)

    def of_recent(self, opening: bool) -> jax.Array:
        """What visibility is judged by."""
        depth = self.alone(len(self.recent)) if opening else self.recent
        is_first = jnp.arange(len(depth)) < len(depth) - self.count
        return jnp.where(is_first[:, None, None, None], self.first[1, 0], depth)
