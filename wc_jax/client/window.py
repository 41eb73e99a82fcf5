"""The window that a client shows its generator: frame 0, the recent frames and the block to generate."""

import jax
import jax.numpy as jnp

from wc_jax.game import BLOCK
from wc_jax.world.frames import Frames, concatenate, take


def gather(first: Frames, recent: Frames, held: jax.Array, target: Frames) -> tuple[Frames, jax.Array]:
    """The window, and the position of the target in it. Only the last `held` frames of `recent` exist yet.

    The frames that exist come first and the padding last, so one shape serves all. Rotary positions and the control
    history then run over real frames only, and no block sees the padding.
    """
    room = len(recent.cameras)
    valid = jnp.concatenate([jnp.ones(1, bool), jnp.arange(room) >= room - held, jnp.ones(BLOCK, bool)])
    return take(concatenate(first, recent, target), jnp.argsort(~valid, stable=True)), valid.sum() - BLOCK
