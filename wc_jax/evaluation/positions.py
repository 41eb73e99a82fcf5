"""The baselines for a closed loop's positions, and a test of whether they stay within the walls."""

import functools

import jax
import numpy as np

from wc_jax.arrays import Array, Params
from wc_jax.client import tracker
from wc_jax.game import Game
from wc_jax.models.state.spec import StateSpec
from wc_jax.world import extrapolation
from wc_jax.world.frames import take
from wc_jax.world.table import PlayerTable, video_angles


@functools.partial(jax.jit, static_argnums=0)
def dead_reckoning(game: Game, own: PlayerTable) -> jax.Array:
    """Returns a player's path [T - 1, 3] after frame 0, from its start and its controls alone.

    `own` has the player's rows [F, ...] of the player table.
    """
    start = own.states[0]
    yaw, _ = video_angles(game, start.yaw, start.pitch, jax.lax.collapse(own.turns(game)[1:], 0, 2))
    body = extrapolation.initial_kinematics(game, start, take(own.ticks, 0))
    ticks = jax.tree.map(lambda x: jax.lax.collapse(x[1:], 0, 2), own.ticks)
    return extrapolation.extrapolate(game, body, ticks, yaw)[1]


@functools.partial(jax.jit, static_argnames=("spec", "block"))
def read_video(
    spec: StateSpec,
    params: Params,
    map_id: jax.Array,
    latents: jax.Array,
    ticks: jax.Array,
    start: jax.Array,
    *,
    block: int,
) -> tuple[jax.Array, jax.Array]:
    """Returns the filtered positions [F - 1, 3] and the depth [T - 1, rows, columns] of a video's `latents` [F, ...].

    The state model reads them `block` frames at a time, as in a client whose player begins at the position `start`.
    """

    def advance(carry: tuple, inputs: tuple) -> tuple[tuple, tuple[jax.Array, jax.Array]]:
        reader, estimate = tracker.read(spec, params, carry[0], *inputs)
        track = tracker.locate(spec, reader, estimate, carry[1])
        return (reader, track[-1]), (track, spec.depth(params, inputs[0]))

    blocks = tuple(x[1:].reshape(-1, block, *x.shape[1:]) for x in (latents, ticks))
    track, depth = jax.lax.scan(
        advance, (tracker.start(spec, params, latents[:1], ticks[:1], map_id, start), start), blocks
    )[1]
    return track.reshape(-1, 3), jax.lax.collapse(depth, 0, 3)


def on_floor(walls: np.ndarray, points: Array) -> np.ndarray:
    """Returns whether `points` [..., 2] are inside the outer wall and outside any pillar.

    The `walls` [n, 2, 2] must be closed.
    """
    (x0, y0), (x1, y1) = np.moveaxis(walls - points[..., None, None, :], (-2, -1), (0, 1))
    crosses = ((y0 > 0) != (y1 > 0)) & ((x0 * y1 - x1 * y0) * (y1 - y0) > 0)  # The ray from the point towards +x.
    return crosses.sum(-1) % 2 == 1
