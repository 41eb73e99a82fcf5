"""A player's own controls, as the generator and the state model take them."""

import flax.struct
import numpy as np
from jaxtyping import Float, Int

from wc_jax.arrays import Array


class ObserverSignals(flax.struct.PyTreeNode):
    """Whether the view is blinded by a flash or looks through a scope, and whether that is known. All are integers."""

    flash: Array
    flash_valid: Array
    scope: Array
    scope_level: Array  # 0, 1 or 2
    scope_valid: Array

    @classmethod
    def from_columns(cls, columns: Array) -> "ObserverSignals":
        """Unpacks the array in which files and messages hold signals: [..., 5], in the order of the fields."""
        return cls(*(columns[..., index] for index in range(5)))

    def columns(self) -> np.ndarray:
        """Packs the signals into the array that `from_columns` reads."""
        return np.stack([self.flash, self.flash_valid, self.scope, self.scope_level, self.scope_valid], -1)


class Controls(flax.struct.PyTreeNode):
    """A player's input during F latent frames. Latent frame 0 repeats its one video frame V times."""

    buttons: Float[Array, "F V buttons"]
    turns: Float[Array, "F V 2"]  # Pitch and yaw, from `encode_turn`.
    weapon: Int[Array, "F V"]
    signals: ObserverSignals  # [F]
    tan_half_fov: Float[Array, "F 2"]  # A scope narrows it.
    state_input: Float[Array, "F VQ n"] = None  # The `TickInput.columns` of `Game.state_model_buttons`.


def encode_turn(degrees: Array) -> Array:
    """Returns the mu-law code of a video frame's turn. It has steps of 1/40, and reaches 1 at 20 degrees."""
    xp = degrees.__array_namespace__()
    magnitude = xp.log1p(2.7 * xp.abs(degrees.astype(float)) / 20) / np.log(3.7)
    return (xp.round(40 * xp.sign(degrees) * magnitude) / 40).astype(np.float32)
