"""Learnt sprites of the players, drawn over the map's image of features.

A splat of the field says where a body's centre is. A large model infers the rest, and a small one draws a smudge.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.models.extensions.hook import WindowView
from wc_jax.models.layers import ZEROS
from wc_jax.world import geometry
from wc_jax.world.field import enemies
from wc_jax.world.table import with_history

_DRAWN = 3  # The most bodies in a frame. Any farther ones are left to the field.
_FACINGS = 8
_FALL = 6  # The poses of a fall, one for each latent frame. The last is the corpse.
_STANDS, _MOVES, _FIRES = range(3)
_GAIN = 5.0  # A sprite is seen in few frames, so it must learn faster than other weights.
_OPACITY_GAIN = 4.0
_IN_FRONT = 10.0  # How much more a body counts than the next behind it, where they overlap.
_STILL = 0.02  # A body that moves by less than this fraction of its width in a video frame is standing.
_WALL_SOFTNESS = 0.02  # The fraction of its distance over which a body fades behind a wall.


class Canvas(NamedTuple):
    """The rectangle around a body on which its sprite is drawn."""

    texels: tuple[int, int]  # Rows and columns.
    margin: tuple[float, float]  # Its height and width, as multiples of a body's.


def _canvas(poses: bool) -> Canvas:
    """Returns a canvas that, with `poses`, is wide enough for a corpse and for the flash of a weapon."""
    return Canvas((36, 36), (1.35, 2.7)) if poses else Canvas((32, 20), (1.2, 1.5))


class Bodies(NamedTuple):
    """The nearest players in each frame's view, farthest first. All fields start with [F, bodies]."""

    shown: jax.Array
    centre: jax.Array  # 2: the sprite's row and column, in an image whose edges are at -1 and 1
    half: jax.Array  # 2: half its height and width there
    distance: jax.Array  # Horizontal, in u, to the body's near side.
    enemy: jax.Array
    gait: jax.Array  # Whether it stands, moves or fires.
    facing: jax.Array  # Which of `_FACINGS` sides is turned to the viewer.
    fallen: jax.Array  # Its pose in a fall, counting from 1. It is 0 for the living.

    @classmethod
    def blank(cls) -> "Bodies":
        """Returns placeholders for one frame, without the axis F."""
        return cls._make([*map(jnp.ones, (1, (1, 2), (1, 2), 1)), *jnp.zeros((4, 1), int)])


def bodies_in_view(view: WindowView, *, poses: bool = False) -> Bodies:
    """Returns the bodies that each frame of a window may show. With `poses`, they also fire, fall and lie dead.

    The map's image hides those behind a wall, more exactly than predicted depth can. So a player counts as long as its
    state is known, which it is not in a memory block.
    """
    game = view.game
    players = view.players
    states = players.states
    moving = jnp.linalg.norm(view.moves, axis=-1) > _STILL * game.body_width * view.clock.video_per_latent
    gait = jnp.where(moving, _MOVES, _STANDS)
    fallen = jnp.zeros(states.shape, int)
    if poses and game.combat:
        history = players.history or with_history(game, players).history
        gait = jnp.where(players.held(game, game.combat.button) > 0, _FIRES, gait)
        fallen = history.corpse * history.frames_dead.astype(int).clip(1, _FALL)
    height, width = _canvas(poses).margin
    cameras = view.frames.cameras[:, None]
    tan_half_fov = view.tan_half_fov[:, None]
    nearest = game.body_width / 4
    upright = players.heights(game)[..., None] * np.array([0, 0, 1], np.float32)
    top, middle, bottom = (
        geometry.project(cameras, states.position + share * upright, tan_half_fov, near=nearest)
        for share in (0.5 + height / 2, 0.5, 0.5 - height / 2)
    )
    half_width = width * game.body_width / 2 / middle.depth.clip(min=nearest) / tan_half_fov[..., 0]
    away = states.position[..., :2] - cameras[..., :2, 3]
    distance = jnp.linalg.norm(away, axis=-1)
    side = (jnp.radians(states.yaw) - jnp.arctan2(away[..., 1], away[..., 0])) / (2 * np.pi)
    known = players.ticks.valid.any(-1) & (states.alive | (fallen > 0))
    in_view = (middle.depth > nearest) & (jnp.abs(middle.x) < 1 + half_width) & (top.y < 1) & (bottom.y > -1)
    everyone = Bodies(
        shown=view.shows_players & known & in_view & (np.arange(game.players) != view.slot),
        centre=jnp.stack([(top.y + bottom.y) / 2, middle.x], -1),
        half=jnp.maximum(jnp.stack([(bottom.y - top.y) / 2, half_width], -1), 1e-3),
        distance=jnp.maximum(distance - nearest, nearest),
        enemy=jnp.broadcast_to(enemies(game, view.config.field, view.info), states.shape).astype(int),
        gait=gait,
        facing=jnp.round(side * _FACINGS).astype(int) % _FACINGS,
        fallen=fallen,
    )
    _, chosen = jax.lax.top_k(everyone.shown / everyone.distance, min(_DRAWN, max(game.players - 1, 1)))
    return jax.tree.map(lambda x: x[np.arange(len(x))[:, None], chosen[:, ::-1]], everyone)


def _resampling(centre: jax.Array, half: jax.Array, pixels: int, texels: int) -> jax.Array:
    """Returns weights [..., texels, pixels] that stretch a sprite along one axis, and average it if it shrinks."""
    texel = ((2 * np.arange(pixels, dtype=np.float32) + 1) / pixels - 1 - centre[..., None]) / half[..., None]
    gap = (texel[..., None, :] + 1) * texels / 2 - (np.arange(texels, dtype=np.float32)[:, None] + 0.5)
    reach = jnp.maximum(texels / (half * pixels), 1)[..., None, None]
    return jax.nn.relu(1 - jnp.abs(gap) / reach) / reach


class BodyImage(nn.Module):
    """Draws bodies over an image [F, rows, c, columns], except where its walls are nearer."""

    poses: bool = False

    @nn.compact
    def __call__(self, image: jax.Array, wall_distance: jax.Array, bodies: Bodies) -> jax.Array:
        frames, rows, channels, columns = image.shape
        height, width = _canvas(self.poses).texels
        shape = height, channels + 1, width

        def table(name: str, *kinds: int) -> jax.Array:
            return _GAIN * jnp.asarray(self.param(name, ZEROS, (*kinds, *shape)), jnp.float32)

        sprites = table("shared") + table("by_team", 2, _FACINGS)[bodies.enemy, bodies.facing]
        sprites += table("by_gait", 2 + self.poses, _FACINGS)[bodies.gait, bodies.facing]
        if self.poses:
            falling = table("fall", _FALL)[bodies.fallen - 1]
            falling += table("fall_by_team", 2, _FALL)[bodies.enemy, bodies.fallen - 1]
            sprites = jnp.where(bodies.fallen[..., None, None, None] > 0, falling, sprites)
        opacity = nn.sigmoid(_OPACITY_GAIN * sprites[..., -1:, :] - 1)
        # All bodies are drawn in one product, as a weighted mean in which each counts more than the one behind it.
        weight = opacity * _IN_FRONT ** np.arange(sprites.shape[1], dtype=np.float32)[:, None, None, None]
        sprites = jnp.concatenate([weight * sprites[..., :-1, :], weight, opacity], -2)

        middle_row = ((bodies.centre[..., 0] + 1) * rows / 2).astype(int).clip(0, rows - 1)
        walls = jax.lax.stop_gradient(wall_distance)[np.arange(frames)[:, None], middle_row]
        clear = ((walls / bodies.distance[..., None] - 1) / _WALL_SOFTNESS + 1).clip(0, 1) * bodies.shown[..., None]
        across = _resampling(bodies.centre[..., 1], bodies.half[..., 1], columns, width) * clear[:, :, None]
        down = _resampling(bodies.centre[..., 0], bodies.half[..., 0], rows, height)
        stretched = jax.lax.collapse(sprites, 2, 4) @ across
        down = jax.lax.collapse(down, 1, 3)  # A plain product of matrices is far quicker on a CPU than an einsum.
        drawn = (down.mT @ stretched.reshape(*down.shape[:2], -1)).reshape(frames, rows, -1, columns)
        features, weight, opacity = jnp.split(drawn, [channels, channels + 1], 2)
        cover = jnp.minimum(opacity, 1)
        return (1 - cover) * image + cover / (weight + 1e-3) * features
