"""What the paper's rays and field leave for the generator to work out, spelt out for each token.

A latent frame spans four video frames, and the rays and the field describe only the last. A splat says where a body's
centre is, but not which part of the body a token shows. A large model infers both; a small one blurs them.
"""

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax import geometry
from wc_jax.game import BLOCK, VIDEO_PER_LATENT, Game
from wc_jax.world.field import FieldConfig, enemies
from wc_jax.world.frames import Frames, Seat, state_cameras
from wc_jax.world.table import PlayerTable

_SWEEP_GAIN, _GROWTH_GAIN = 4.0, 8.0  # They bring the usual changes within a latent frame to about 1.
_RANKS = 1.0, -1.0  # Of the nearest body and the next.
_LIMIT = 3.0  # Of any detail. A respawn is not a movement.


def early_states(table: PlayerTable) -> jax.Array:
    """States [F, P, 6] in the first video frame of each latent frame, for frame 0 and whole blocks.

    A window's blocks need not follow each other in time, so the first frame of each takes its speed from the second.
    """
    later = np.array([f + (f % BLOCK == 1) for f in range(len(table.states))])
    step = table.positions[later] - table.positions[np.maximum(later - 1, 0)]
    turned = jnp.asarray(table.turns)[:, :, 1:].sum(2).at[0].set(0)
    change = jnp.concatenate([step * (1 - 1 / VIDEO_PER_LATENT), turned[..., ::-1], jnp.zeros_like(step[..., :1])], -1)
    return table.states - change


def _cameras(game: Game, frames: Frames, slot: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Everyone's states [2, F, P, 6] and the own cameras [2, F, 4, 4], in the last and in the first video frame."""
    states = jnp.stack([frames.players.states, early_states(frames.players)])
    return states, state_cameras(game, states[:, :, slot])


def ray_details(
    game: Game, frames: Frames, slot: jax.Array, anchor: jax.Array, grid: tuple[int, int], unit: float
) -> jax.Array:
    """[F, h, w, 9]: how far along its ray the eye is, the token's place in the picture, and the ray's sweep."""
    cameras, tans = _cameras(game, frames, slot)[1], frames.controls.tans
    late, early = (geometry.plucker_rays(x, tans, anchor, grid, unit) for x in cameras)
    along = (late[..., :3] * geometry.to_camera(anchor, cameras[0, :, None, None, :3, 3])).sum(-1, keepdims=True) / unit
    sweep = jnp.clip(_SWEEP_GAIN * (late - early), -_LIMIT, _LIMIT)
    return jnp.concatenate([along, 2 * geometry.cell_rays(grid, tans)[..., :2], sweep], -1)


def body_details(game: Game, config: FieldConfig, frames: Frames, seat: Seat, grid: tuple[int, int]) -> jax.Array:
    """[F, h, w, 2, 11], of the two nearest visible players whose boxes touch the token; zeros where there are fewer.

    They are the token's place across and down the box, the box's size, the place across in the first video frame, the
    change in size, the offset in tokens (2), the side that faces the viewer (2), the team, and the rank: 1 or -1.
    """
    table, (states, cameras) = frames.players, _cameras(game, frames, seat.slot)
    height = table.heights(game)
    seen = geometry.to_camera(cameras[:, :, None], states[..., :3].at[..., 2].add(height / 2))  # [2, F, P, 3]
    depth = jnp.maximum(seen[..., 2:], game.body_width / 2)
    tans = jnp.where(frames.controls.tans > 0, frames.controls.tans, 1)  # A window's padding has zeros.
    scale = np.array(grid[::-1]) / 2 / tans[:, None] / depth  # Tokens for each unit, across and down.
    half = scale * jnp.stack([jnp.full_like(height, game.body_width), height], -1) / 2
    centres = jnp.stack(jnp.meshgrid(*(jnp.arange(n) + (1 - n) / 2 for n in grid[::-1])), -1)
    offset = centres[:, :, None] - (scale * seen[..., :2])[:, :, None, None]  # [2, F, h, w, P, 2]
    place = offset / (half[:, :, None, None] + 0.5)

    size = jnp.log(half[..., 1])
    away = table.positions - table.positions[:, seat.slot, None]
    facing = jnp.radians(states[0, ..., 3]) - jnp.arctan2(away[..., 1], away[..., 0])
    side = jnp.where(enemies(game, config, seat.teams, seat.slot), 1.0, -1.0)
    growth = _GROWTH_GAIN * (size[0] - size[1])
    size, growth, sin, cos = (x[:, None, None] for x in (size[0], growth, jnp.sin(facing), jnp.cos(facing)))
    (across, down), offsets = jnp.unstack(place[0], axis=-1), jnp.unstack(offset[0], axis=-1)
    parts = across, down, size, place[1, ..., 0], growth, *offsets, sin, cos, side
    details = jnp.stack(jnp.broadcast_arrays(*parts), -1)

    shown = (frames.visible | (not config.visibility_gate)) & table.alive & (jnp.arange(len(seat.teams)) != seat.slot)
    touches = (place.min(0) < 1).all(-1) & (place.max(0) > -1).all(-1)
    touches &= (shown & (seen[..., 2].max(0) > geometry.NEAR))[:, None, None]
    ranks = jnp.array(_RANKS[: len(seat.teams)])[:, None]
    nearness, nearest = jax.lax.top_k(jnp.where(touches, 1 / depth[0, :, None, None, :, 0], 0), len(ranks))
    details = jnp.clip(jnp.take_along_axis(details, nearest[..., None], -2), -_LIMIT, _LIMIT)
    rank = jnp.broadcast_to(ranks, (*nearest.shape, 1))
    return jnp.concatenate([details, rank], -1) * (nearness > 0)[..., None]
