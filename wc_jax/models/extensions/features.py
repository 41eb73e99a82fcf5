"""What several extensions need: the players' states at the start of a latent frame, and Fourier features."""

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.game import BLOCK, VIDEO_PER_LATENT
from wc_jax.world.players import PlayerState
from wc_jax.world.table import PlayerTable

FEATURE_LIMIT = 3.0
"""The largest size of a feature that measures change. A respawn is not a movement."""


def early_states(table: PlayerTable) -> PlayerState:
    """Estimates the states [F, P] in the first video frame of each latent frame, for frame 0 and whole blocks.

    A window's blocks need not follow each other in time, so the first frame of each takes its speed from the second.
    """
    states = table.states
    later = np.array([f + 1 if f % BLOCK == 1 else f for f in range(len(table.weapons))])
    step = states.position[later] - states.position[np.maximum(later - 1, 0)]
    pitch_turned, yaw_turned = jnp.unstack(jnp.asarray(table.turns)[:, :, 1:].sum(2).at[0].set(0), axis=-1)
    position = states.position - step * (1 - 1 / VIDEO_PER_LATENT)
    return PlayerState(position, states.yaw - yaw_turned, states.pitch - pitch_turned, states.alive)


def fourier_features(x: jax.Array, count: int, std: float) -> jax.Array:
    """Returns the sines and cosines [..., 2 * count] of fixed random projections of `x`."""
    # NumPy guarantees this generator's stream, so the matrix need not be stored with the weights.
    matrix = np.random.RandomState(0).normal(0, std, (x.shape[-1], count))
    phase = jnp.matmul(x, matrix.astype(np.float32), precision="highest")
    return jnp.concatenate([jnp.sin(phase), jnp.cos(phase)], -1)
