"""The closed loop: a client that is told only its controls, and finds its position and who it sees by itself.

Before a block it extrapolates its own path and publishes that. It judges visibility against the depth of its recent
frames, and again against the first denoising step's. Afterwards it corrects its position from what it drew.
"""

from collections.abc import Callable
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp

from wc_jax.client import sight, tracker
from wc_jax.client.block import Client, Inputs
from wc_jax.client.depths import Depths
from wc_jax.game import BLOCK, VIDEO_PER_LATENT, Game
from wc_jax.models.layers import Params
from wc_jax.state_spec import StateSpec
from wc_jax.world import extrapolation
from wc_jax.world.frames import concatenate, take
from wc_jax.world.table import History, PlayerTable, video_angles
from wc_jax.world.walls import Walls, observe

_COASTING = 0.9  # The share of its speed that another player is taken to keep in each video frame.


class Senses(flax.struct.PyTreeNode):
    """What a client carries besides a `Client`. `seen` and `known` cover its recent frames."""

    tracker: tracker.Tracker
    body: extrapolation.Body
    origin: jax.Array  # Where the block began.
    first: sight.Sight  # Of frame 0.
    seen: sight.Sight
    known: jax.Array  # [F, 3]: corrected positions
    walls: Walls | None


def _own_history(client: Client) -> History:
    last = take(client.latest.players.history, (-1, client.seat.slot))
    assert last is not None
    return last


def _angles(game: Game, last: History, turns: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Yaw and pitch [4, 4] through the next block."""
    yaw, pitch = video_angles(game, last.yaw, last.pitch, jax.lax.collapse(turns, 0, 2))
    return yaw.reshape(BLOCK, -1), pitch.reshape(BLOCK, -1)


def start(spec: StateSpec, params: Params, recent: int, client: Client) -> Senses:
    """For a client at frame 0, whose pose is known. It will look back `recent` latent frames."""
    game, first, slot = spec.game, client.first, client.seat.slot
    own = take(first.players, (0, slot))
    yaw, pitch = (jnp.full((1, VIDEO_PER_LATENT), angle) for angle in own.states[3:5])
    view = sight.sight_of(game, slot, first.players, yaw, pitch)
    return Senses(
        tracker=tracker.start(spec, params, client.seat.map_id, first.latents, first.controls.ticks, own.positions),
        body=extrapolation.setting_off(game, own.states, own.substeps),
        origin=own.positions,
        first=view,
        seen=take(view, jnp.zeros(recent, int)),
        known=jnp.tile(own.positions, (recent, 1)),
        walls=Walls.unseen(spec.tracking.wall_cells) if spec.tracking.wall_cells else None,
    )


def at_known_positions(game: Game, cameras: jax.Array, known: jax.Array) -> jax.Array:
    """Rays see recent frames at their corrected positions, while the field keeps the published ones."""
    return cameras.at[-len(known) :, :3, 3].set(known + jnp.array([0, 0, game.eye_height]))


def review(game: Game, client: Client, senses: Senses, depths: Depths, opening: bool) -> tuple[Client, Senses]:
    """Looks over the context before a block: who is in it, where it really was, and which walls it shows."""
    recent, walls, depth = client.recent, senses.walls, depths.of_recent(opening)
    if opening:  # Only the newest block is judged, and it keeps those labels for the other opening blocks.
        visible = sight.labels(game, *take((senses.seen, depths.recent), slice(-BLOCK, None)))
    else:
        visible = sight.labels(game, senses.seen, depth)
        recent = recent.replace(cameras=at_known_positions(game, recent.cameras, senses.known))
    recent = recent.replace(visible=recent.visible.at[-len(visible) :].set(visible))
    if walls is not None:
        walls = observe(game, walls, senses.seen.cameras[-BLOCK:, -1], depth[-BLOCK:, -1])
    first = client.first.replace(visible=sight.labels(game, senses.first, depths.of_first(opening)))
    return client.replace(first=first, recent=recent), senses.replace(walls=walls)


def plan(
    game: Game, body: extrapolation.Body, last: History, own: PlayerTable, *obstacles: Any
) -> tuple[extrapolation.Body, PlayerTable]:
    """Fills in a player's column of the table for the next block. Only its controls and alive flag are read."""
    yaw, pitch = _angles(game, last, own.turns)
    body, path = extrapolation.extrapolate(game, body, jax.lax.collapse(own.substeps, 0, 2), yaw.ravel(), *obstacles)
    path = path.reshape(BLOCK, VIDEO_PER_LATENT, 3)
    return body, own.replace(states=jnp.column_stack([path[:, -1], yaw[:, -1], pitch[:, -1], own.alive]), path=path)


def _coasting(seen: sight.Sight) -> jax.Array:
    """Where the others will be [16, P, 3] if they slow down. Their own plans for the block are not known yet."""
    feet, travelled = seen.feet[-1], jnp.cumsum(_COASTING ** jnp.arange(BLOCK * VIDEO_PER_LATENT))
    return jnp.where(seen.others[-1, :, None], feet[-1] + travelled[:, None, None] * (feet[-1] - feet[-2]), jnp.inf)


def publish(spec: StateSpec, client: Client, senses: Senses, own: PlayerTable) -> tuple[Senses, PlayerTable]:
    others = _coasting(senses.seen) if spec.tracking.solid_players else None
    body, own = plan(spec.game, senses.body, _own_history(client), own, senses.walls, others)
    return senses.replace(body=body, origin=senses.body.position), own


def step(
    spec: StateSpec,
    params: Params,
    generate: Callable[..., Client],
    client: Client,
    senses: Senses,
    depth: jax.Array,
    inputs: Inputs,
    players: PlayerTable,
) -> tuple[Client, Senses]:
    """Advances a client by a block with `generate`, which is `block.step` with its model filled in.

    `depth` is that of the recent frames.
    """
    game, slot = spec.game, client.seat.slot
    ahead = sight.sight_of(game, slot, players, *_angles(game, _own_history(client), players.turns[:, slot]))
    inputs = inputs.replace(visible=sight.labels(game, ahead, sight.expected_depth(game, senses.seen, depth, ahead)))
    client = generate(client, inputs, players, retest=lambda x: sight.labels(game, ahead, spec.depth(params, x)))
    seen = take(concatenate(senses.seen, ahead), slice(BLOCK, None))

    reader, estimate = tracker.read(spec, params, senses.tracker, client.latest.latents, inputs.controls.ticks)
    published = players.positions[:, slot]
    known = published + spec.tracking.gain * (tracker.locate(spec, reader, estimate, senses.origin) - published)
    body, known = senses.body._replace(position=known[-1]), jnp.concatenate([senses.known[BLOCK:], known])
    return client, senses.replace(tracker=reader, body=body, seen=seen, known=known)
