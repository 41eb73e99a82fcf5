"""The generator's inputs besides latents and timesteps: as they are made from a window, and once they are embedded."""

import dataclasses
from typing import Literal

import flax.struct
import jax
import numpy as np
from jaxtyping import Float, Int, PyTree

from wc_jax.arrays import Array
from wc_jax.world.controls import ObserverSignals
from wc_jax.world.field import FieldConfig


@dataclasses.dataclass(frozen=True)
class ConditioningConfig:
    """How a window becomes the generator's input. The defaults are the released model's, quirks included."""

    field: FieldConfig = dataclasses.field(default_factory=FieldConfig)
    # Rays are relative to a camera of the window, to the map's centre in `Game`, or to the middle of the map's extent
    # in the training data. With the last, their unit is a quarter of that extent, and not `ray_unit`.
    ray_anchor: Literal["window", "map", "extent"] = "window"
    ray_unit: float = 420.0
    clip_turns: bool = False  # Clips turns to 20 degrees in a video frame.
    round_inputs: bool = True  # Rounds positions, cameras and controls to bfloat16.
    field_on_context: bool = False  # Whether teacher forcing's context has the field. A KV cache write always has it.
    rays_in_distillation: bool = False
    history_in_training: bool = False  # Without it, the field sums turns over the window and ignores the pitch limit.


class Conditions(flax.struct.PyTreeNode):
    """A batch's conditions, before they are embedded. Latent frame 0 repeats its one video frame V times."""

    buttons: Float[jax.Array, "B F V buttons"]
    turns: Float[jax.Array, "B F V 2"]  # Pitch and yaw, mu-law encoded.
    weapon: Int[jax.Array, "B F V"]
    signals: ObserverSignals  # [B, F]
    rays: Float[jax.Array, "B F h w 6"] | None  # Plücker coordinates. None drops the ray term, which zeros would not.
    field: Float[jax.Array, "B F h w 23"] | None  # None drops the injector.
    prompt: Float[jax.Array, "#B rows text_dim"] | None = None  # Zeros follow, up to text_len rows.
    extra: dict[str, PyTree] = dataclasses.field(default_factory=dict)  # The extensions' inputs, with B in front.
    only: jax.Array | None = None  # If just one block will be run, its first frame. The others need not be embedded.


class Embeddings(flax.struct.PyTreeNode):
    """`Conditions` as the DiT takes them. They do not depend on the noise, so all denoising steps share them."""

    control: Float[jax.Array, "B F D"] | None = None
    signal: Float[jax.Array, "B F D"] | None = None
    ray: Float[jax.Array, "B F S D"] | None = None
    field_residual: Float[jax.Array, "B F S D"] | None = None  # The state injector's output.
    text: Float[jax.Array, "#B rows D"] | None = None  # With fewer than text_len rows, the last stands for the rest.
    extra_by_frame: dict[str, PyTree] = dataclasses.field(default_factory=dict)  # The extensions' terms, [B, F, ...]
    extra: dict[str, PyTree] = dataclasses.field(default_factory=dict)  # The extensions' terms that all frames share

    def frames(self, start: jax.Array | int, count: int) -> "Embeddings":
        """Returns the embeddings of `count` frames from `start` on."""
        by_frame = self.replace(text=None, extra={})
        part = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, count, 1), by_frame)
        return part.replace(text=self.text, extra=self.extra)


def without_padding(prompt: Array | None) -> Array | None:
    """Cuts a stored prompt [1, text_len, text_dim] after its last row that is not zero."""
    return None if prompt is None else prompt[:, : 1 + np.flatnonzero(prompt.any((0, 2))).max(initial=0)]
