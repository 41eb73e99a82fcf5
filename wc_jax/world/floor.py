"""The floor of a map, as far as the players of a training set have stood on it, and sliding along its edge.

It is the set of places for a body's centre, so its edge is already half a body away from the walls.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Float

from wc_jax.arrays import Array

_SLACK = 0.25  # How far beyond the edge a body may end a step, in cells.


class Floor(NamedTuple):
    """A table of the signed distance to the floor's edge. A state bundle has one for each map, along a first axis."""

    clearance: Float[Array, "cells cells"]  # In u, and negative off the floor.
    corner: Float[Array, "2"]  # The lowest x and y of the table.
    cell: Array  # The side of a cell, in u.

    def at(self, point: jax.Array) -> jax.Array:
        """Returns the clearance at `point` [2]."""
        return map_coordinates(self.clearance, list((point - self.corner) / self.cell - 0.5), order=1, mode="nearest")

    def slide(self, start: jax.Array, step: jax.Array) -> jax.Array:
        """Returns the part of a `step` [2] from `start` that stays on the floor.

        A body that starts off the floor, where no training player has been, may go anywhere but farther off.
        """
        slack = _SLACK * self.cell
        before = self.at(start)
        limit = jnp.where(before < -slack, before, 0)
        after = self.at(start + step)
        # The wall that counts is the one that the step meets. Near a pillar's corner, another is closer to its end.
        free = jnp.where(after < limit, ((before - limit) / jnp.maximum(before - after, 1e-6)).clip(0, 1), 1)
        slope = jax.grad(self.at)(start + free * step)
        end = start + step + (1 - free) * jax.nn.relu(-step @ slope) * slope / jnp.maximum(slope @ slope, 0.5)
        for _ in range(2):  # A corner has two walls.
            clearance, slope = jax.value_and_grad(self.at)(end)
            end += jax.nn.relu(limit - clearance) * slope / jnp.maximum(slope @ slope, 0.5)
        is_shorter = jnp.linalg.norm(end - start) <= jnp.linalg.norm(step) + slack
        return jnp.where(is_shorter & (self.at(end) >= jnp.minimum(before - 1e-3, -slack)), end - start, 0)
