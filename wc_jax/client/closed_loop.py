"""The closed loop: a client that is told only its controls, and finds its position and who it sees by itself.

Before a block it extrapolates its own path and publishes that. It judges visibility against the depth of its recent
frames, and again against the first denoising step's. Afterwards it corrects its position from what it drew.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp

from wc_jax import geometry
from wc_jax.client import tracker
from wc_jax.client.block import Client, Inputs
from wc_jax.game import BLOCK, VIDEO_PER_LATENT, Game
from wc_jax.models.layers import Params
from wc_jax.state_spec import StateSpec
from wc_jax.world import extrapolation, visibility
from wc_jax.world.frames import concatenate, take
from wc_jax.world.table import PlayerTable, video_angles

_WALL_RANGE = 5.0  # In body widths. Farther depth is too coarse to place a wall.


class Sight(NamedTuple):
    """Where a client looks, and where the others are, in each video frame of some latent frames."""

    cameras: jax.Array  # [F, 4, 4, 4]
    feet: jax.Array  # [F, 4, P, 3]
    others: jax.Array  # [F, P]: alive, and not the client


class Senses(flax.struct.PyTreeNode):
    """What a client carries besides a `Client`. `sight`, `depth` and `known` cover its recent frames."""

    tracker: tracker.Tracker
    body: extrapolation.Body
    sight: Sight
    depth: jax.Array  # [F, 4, rows, columns]
    known: jax.Array  # [F, 3]: corrected positions
    walls: jax.Array  # [blocks, points, 2], a ring buffer


def labels(game: Game, sight: Sight, depth: jax.Array) -> jax.Array:
    """Who is visible [F, P], in any video frame, against `depth` [F, 4, rows, columns]."""
    test = jax.vmap(jax.vmap(functools.partial(visibility.visible_players, game)))
    return test(sight.cameras, depth, sight.feet).any(1) & sight.others


def expected_depth(game: Game, seen: Sight, depth: jax.Array, target: Sight) -> jax.Array:
    """The `depth` of frames already seen, moved into the cameras of a block that is not generated yet."""
    points = visibility.back_project(game, seen.cameras, depth).reshape(-1, 3)
    return jax.vmap(jax.vmap(lambda camera: visibility.reproject(game, points, camera, depth.shape[2:])))(
        target.cameras
    )


def sight_of(game: Game, slot: jax.Array, players: PlayerTable, yaw: jax.Array, pitch: jax.Array) -> Sight:
    """From a table with paths, and the client's angles [F, 4]."""
    feet = players.path.swapaxes(1, 2)
    others = players.alive & (jnp.arange(game.players) != slot)
    return Sight(geometry.camera(feet[:, :, slot], yaw, pitch, game.eye_height), feet, others)


def _own_angles(game: Game, client: Client, turns: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Yaw and pitch [4, 4] through the next block."""
    last = take(client.recent.players.history, (-1, client.seat.slot))
    assert last is not None
    yaw, pitch = video_angles(game, last.yaw, last.pitch, jax.lax.collapse(turns, 0, 2))
    return yaw.reshape(BLOCK, -1), pitch.reshape(BLOCK, -1)


def _wall_points(game: Game, sight: Sight, depth: jax.Array) -> jax.Array:
    """For each column of each latent frame's last picture, the near point that is at eye level, or infinity."""
    cameras, depth = sight.cameras[:, -1], depth[:, -1]
    points = visibility.back_project(game, cameras, depth)
    drop = jnp.abs(points[..., 2] - cameras[:, None, None, 2, 3])
    level = drop == drop.min(1, keepdims=True)
    usable = level & (drop < game.eye_height / 2) & (depth < _WALL_RANGE * game.body_width)
    chosen = jnp.take_along_axis(points[..., :2], usable.argmax(1)[:, None, :, None], 1)[:, 0]
    return jnp.where(usable.any(1)[..., None], chosen, jnp.inf).reshape(-1, 2)


def start(spec: StateSpec, params: Params, recent: int, client: Client) -> tuple[Client, Senses]:
    """Takes over a client at frame 0, whose pose is known. It will look back `recent` latent frames."""
    game, first, slot = spec.game, client.first, client.seat.slot
    own = take(first.players, (0, slot))
    yaw, pitch = (jnp.full((1, VIDEO_PER_LATENT), angle) for angle in own.states[3:5])
    sight = sight_of(game, slot, first.players, yaw, pitch)
    depth = jnp.exp(spec.log_depth(params, first.latents))[:, :1].repeat(VIDEO_PER_LATENT, 1)
    visible, repeated = labels(game, sight, depth), jnp.zeros(recent, int)
    senses = Senses(
        tracker=tracker.start(spec, params, client.seat.map_id, first.latents, first.controls.ticks, own.positions),
        body=extrapolation.setting_off(game, own.states, own.substeps),
        sight=take(sight, repeated),
        depth=depth[repeated],
        known=jnp.tile(own.positions, (recent, 1)),
        walls=jnp.full((spec.tracking.wall_blocks, BLOCK * depth.shape[-1], 2), jnp.inf),
    )
    seen = client.recent.replace(visible=jnp.broadcast_to(visible, client.recent.visible.shape))
    return client.replace(first=first.replace(visible=visible), recent=seen), senses


def publish(spec: StateSpec, client: Client, senses: Senses, own: PlayerTable) -> tuple[Senses, PlayerTable]:
    """Fills in the client's column of the table for the next block. Only its controls and alive flag are read."""
    game = spec.game
    yaw, pitch = _own_angles(game, client, own.turns)
    walls = senses.walls.reshape(-1, 2) if spec.tracking.wall_blocks else None
    body, path = extrapolation.extrapolate(game, senses.body, jax.lax.collapse(own.substeps, 0, 2), yaw.ravel(), walls)
    path = path.reshape(BLOCK, VIDEO_PER_LATENT, 3)
    states = jnp.column_stack([path[:, -1], yaw[:, -1], pitch[:, -1], own.alive])
    return senses.replace(body=body), own.replace(states=states, path=path)


def step(
    spec: StateSpec,
    params: Params,
    generate: Callable[..., Client],
    client: Client,
    senses: Senses,
    inputs: Inputs,
    players: PlayerTable,
    opening: bool,
) -> tuple[Client, Senses]:
    """Advances a client by a block with `generate`, which is `block.step` with its model filled in."""
    game, slot, recent = spec.game, client.seat.slot, len(senses.known)
    sight = sight_of(game, slot, players, *_own_angles(game, client, players.turns[:, slot]))
    expected = labels(game, sight, expected_depth(game, senses.sight, senses.depth, sight))

    def retest(latents: jax.Array) -> jax.Array:
        return labels(game, sight, jnp.exp(spec.log_depth(params, latents)))

    if not opening:  # Rays see recent frames at their corrected positions, while the field keeps the published ones.
        cameras = client.recent.cameras.at[-recent:, :3, 3].set(senses.known + jnp.array([0, 0, game.eye_height]))
        client = client.replace(recent=client.recent.replace(cameras=cameras))
    earlier = client.recent.latents
    client = generate(client, inputs.replace(visible=expected), players, retest=retest)
    latents = client.recent.latents[-BLOCK:]

    # The oldest frame is only there as its successor's neighbour.
    depth = jnp.exp(spec.log_depth(params, jnp.concatenate([earlier, latents])[-recent - 1 :]))[1:]
    seen = take(concatenate(senses.sight, sight), slice(BLOCK, None))
    visible = client.recent.visible.at[-recent:].set(labels(game, seen, depth))

    reader, estimate = tracker.read(spec, params, senses.tracker, latents, inputs.controls.ticks)
    published = players.positions[:, slot]
    known = published + spec.tracking.gain * (tracker.locate(spec, reader, estimate, senses.known[-1]) - published)
    walls = senses.walls
    if spec.tracking.wall_blocks:
        walls = walls.at[client.blocks % len(walls)].set(_wall_points(game, sight, depth[-BLOCK:]))
    body, known = senses.body._replace(position=known[-1]), jnp.concatenate([senses.known[BLOCK:], known])
    return client.replace(recent=client.recent.replace(visible=visible)), Senses(
        reader, body, seen, depth, known, walls
    )
