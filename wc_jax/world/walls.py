"""The walls that a client has seen, fused from its predicted depth into a floor plan of signed distances.

The plan wraps around at its edges, so it has one size on any map. Lengths here are in body widths.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Float

from wc_jax.game import Game
from wc_jax.world import geometry

_CELL = 0.5
_THICKNESS = 1.5  # How far behind a surface the space counts as solid.
_TRUSTED_RANGE = 3.0  # Evidence from beyond it falls with the square of the distance.
_UNSEEN_WEIGHT = 0.01
_MAX_WEIGHT = 8.0
_REACH = 0.75  # It exceeds a body's radius, because the depth head puts near walls too far away.
_AROUND = np.stack([f(np.pi / 4 * np.arange(8)) for f in (np.cos, np.sin)], -1).astype(np.float32)


class Walls(NamedTuple):
    """A floor plan of truncated signed distances to walls, with the weight of the evidence for each cell."""

    clearance: Float[jax.Array, "cells cells"]  # To the surface behind, in -1..1. It is negative inside a wall.
    weight: jax.Array

    @classmethod
    def unseen(cls, cells: int) -> "Walls":
        """Returns a plan of open floor, with `cells` cells along each side."""
        return cls(jnp.ones((cells, cells)), jnp.full((cells, cells), _UNSEEN_WEIGHT, float))

    def at(self, points: jax.Array) -> jax.Array:
        """Returns the clearance at `points` [n, 2], which are in body widths."""
        return map_coordinates(self.clearance, list(points.T / _CELL), order=1, mode="wrap")


def observe(game: Game, walls: Walls, cameras: jax.Array, depth: jax.Array) -> Walls:
    """Returns `walls` updated with what frames with `cameras` [F, 4, 4] and `depth` [F, rows, columns] show.

    Only surfaces at eye level count.
    """
    chex.assert_shape([cameras, depth], [(len(depth), 4, 4), (None, None, None)])
    cells = len(walls.weight)
    size = _CELL * game.body_width

    def evidence(camera: jax.Array, depth: jax.Array) -> tuple[jax.Array, jax.Array]:
        offset = (jnp.indices((cells, cells)) - camera[:2, 3, None, None] / size + cells / 2) % cells - cells / 2
        points = camera[:3, 3] + jnp.stack([*(size * offset), jnp.zeros((cells, cells))], -1)
        point = geometry.project(camera, points, game.tan_half_fov)
        column, row = point.pixel(depth.shape)
        surface = 1 / map_coordinates(1 / depth, [row - 0.5, column - 0.5], order=1, mode="nearest")
        clearance = (surface - point.depth) / game.body_width
        distance = point.depth / game.body_width
        weight = (point.in_view & (clearance > -_THICKNESS)) / (1 + jnp.square(distance / _TRUSTED_RANGE))
        return weight * jnp.clip(clearance, -1, 1), weight

    total, weight = (x.sum(0) for x in jax.vmap(evidence)(cameras, depth))
    weight += walls.weight
    return Walls((walls.weight * walls.clearance + total) / weight, jnp.minimum(weight, _MAX_WEIGHT))


def contact(game: Game, walls: Walls, position: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the direction out of the walls that a body at `position` [2] touches, and its overlap with them in u.

    Both are zero if it touches none.
    """
    inside = jnp.maximum(-walls.at(position / game.body_width + _REACH * _AROUND), 0)
    normal = -(inside[:, None] * _AROUND).sum(0)
    return normal / (jnp.linalg.norm(normal) + 1e-6), game.body_width * inside.max()
