"""What several extensions need: the players' states at the start of a latent frame, and Fourier features."""

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.models.extensions.hook import WindowView
from wc_jax.world.players import PlayerState

FEATURE_LIMIT = 3.0
"""The largest size of a feature that measures change. A respawn is not a movement."""


def early_states(view: WindowView) -> PlayerState:
    """Estimates the players' states [F, P] in the first video frame of each latent frame."""
    states = view.players.states
    turns = jnp.asarray(view.players.turns(view.game))
    pitch_turned, yaw_turned = jnp.unstack(turns[:, :, 1:].sum(2).at[0].set(0), axis=-1)
    position = states.position - view.moves * (1 - 1 / view.clock.video_per_latent)
    return PlayerState(position, states.yaw - yaw_turned, states.pitch - pitch_turned, states.alive)


def fourier_features(x: jax.Array, count: int, std: float) -> jax.Array:
    """Returns the sines and cosines [..., 2 * count] of fixed random projections of `x`."""
    # NumPy guarantees this generator's stream, so the matrix need not be stored with the weights.
    matrix = np.random.RandomState(0).normal(0, std, (x.shape[-1], count))
    phase = jnp.matmul(x, matrix.astype(np.float32), precision="highest")
    return jnp.concatenate([jnp.sin(phase), jnp.cos(phase)], -1)
