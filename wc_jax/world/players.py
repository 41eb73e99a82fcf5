"""A player's state, and its input in each of the game's ticks."""

from typing import Any

import chex
import flax.struct
import jax
import numpy as np
from jaxtyping import Float

from wc_jax.arrays import Array
from wc_jax.game import Game
from wc_jax.world import geometry


class PlayerState(flax.struct.PyTreeNode):
    """Where players are and where they look. All fields have the same leading axes, and an index applies to those."""

    position: Float[Array, "... 3"]  # Of the feet.
    yaw: Array
    pitch: Array
    alive: Array  # bool

    __iter__ = None  # JAX never refuses an index, so iterating by index would not end.

    def __getitem__(self, index: Any) -> "PlayerState":
        return jax.tree.map(lambda x: x[index], self)

    @property
    def shape(self) -> tuple[int, ...]:
        """The leading axes."""
        return self.yaw.shape

    def camera(self, game: Game) -> jax.Array:
        """Returns each player's camera, [..., 4, 4]."""
        return geometry.camera(self.position, self.yaw, self.pitch, game.eye_height)

    def pose(self) -> np.ndarray:
        """Returns x, y, z, yaw and pitch as [..., 5]."""
        return self.columns()[..., :-1]

    @classmethod
    def from_columns(cls, columns: Array) -> "PlayerState":
        """Unpacks the array in which files and messages hold states: [..., 6] of x, y, z, yaw, pitch and alive."""
        chex.assert_shape([columns], (..., 6))
        return cls(columns[..., :3], columns[..., 3], columns[..., 4], columns[..., 5] > 0.5)

    def columns(self) -> np.ndarray:
        """Packs the states into the float32 array that `from_columns` reads."""
        scalars = np.stack([self.yaw, self.pitch, self.alive], -1)
        return np.concatenate([self.position, scalars], -1, dtype=np.float32)


class TickInput(flax.struct.PyTreeNode):
    """What players did in each tick. A tick that is not `valid` was not recorded, and has zeros."""

    buttons: Float[Array, "... buttons"]  # As 0 and 1.
    turn: Float[Array, "... 2"]  # Pitch and yaw, in TURN_UNITs.
    valid: Array  # bool

    @classmethod
    def from_columns(cls, columns: Array) -> "TickInput":
        """Unpacks the array in which training sets hold ticks: [..., buttons + 3] of buttons, turn and valid."""
        return cls(columns[..., :-3], columns[..., -3:-1], columns[..., -1] > 0.5)

    def columns(self) -> Array:
        """Packs the ticks into the float32 array that `from_columns` reads."""
        xp = self.turn.__array_namespace__()
        return xp.concatenate([self.buttons, self.turn, self.valid[..., None]], -1, dtype="float32")
