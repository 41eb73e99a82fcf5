"""Which players a client can see, judged from the depth of its own view. Unknown depth is NaN."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.game import Game
from wc_jax.world import geometry

# In body widths. They are 40 u, 40 u and 24 u in Counter-Strike.
_CENTRE_HEIGHT = 1.25
_RING_RADIUS = 1.25
_MARGIN = 0.75
_BORDER = 1 / 32  # A point this near to the image's edge, in cells, is out of view.


def clearance(game: Game, camera: jax.Array, depth: jax.Array, points: jax.Array) -> jax.Array:
    """Returns how far `points` [..., 3] are in front of the surface that `camera` sees at `depth` [rows, columns].

    The result is NaN where the depth is unknown, and minus infinity for a point that is out of view.
    """
    point = geometry.project(camera, points, game.tan_half_fov)
    column, row = point.pixel(depth.shape)
    in_view = point.in_front
    for place, size in (row, depth.shape[0]), (column, depth.shape[1]):
        in_view &= (place >= _BORDER) & (place <= size - _BORDER)
    # The surface is the median of the point's cell and its three neighbours above and to the left.
    rows, columns = (jnp.maximum(place.astype(int)[..., None] - np.arange(2), 0) for place in (row, column))
    surface = jnp.nanmedian(depth[rows[..., None], columns[..., None, :]], axis=(-2, -1))
    return jnp.where(in_view, surface - point.depth, -jnp.inf)


def visible_players(game: Game, camera: jax.Array, depth: jax.Array, feet: jax.Array) -> jax.Array:
    """Returns whether each player at `feet` [P, 3] is visible to `camera` [4, 4], given `depth` [rows, columns].

    A player is visible if any of nine points around its body is in view and not behind the surface.
    """
    chex.assert_shape([camera, depth, feet], [(4, 4), (None, None), (None, 3)])
    angles = np.radians(45 * np.arange(8))
    ring = np.stack([np.cos(angles), np.sin(angles), 0 * angles], -1)
    around_centre = np.concatenate([np.zeros((1, 3)), _RING_RADIUS * ring])
    offsets = game.body_width * (around_centre + np.array([0, 0, _CENTRE_HEIGHT]))
    points = feet[:, None] + offsets.astype(np.float32)
    return (clearance(game, camera, depth, points) > -_MARGIN * game.body_width).any(-1)
