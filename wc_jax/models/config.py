"""The generator's sizes."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class GeneratorConfig:
    """The defaults are the released model's. A module whose width is 0 is left out."""

    dim: int = 3072
    heads: int = 24
    ffn_dim: int = 14336
    layers: int = 30
    patch: int = 2
    freq_dim: int = 256
    eps: float = 1e-6
    text_len: int = 512
    text_dim: int = 4096  # Without a prompt there is no cross-attention.

    control_hidden: int = 1024
    control_history: int = 5  # Latent frames of controls that each frame reads.
    weapon_dim: int = 32
    adaln_rank: int = 128
    signal_hidden: int = 128
    ray_hidden: int = 3072
    ray_features: int = 0  # Fourier features of the Plücker coordinates.
    ray_feature_std: float = 3.0
    ray_details: bool = False  # See `wc_jax.world.details`, also for the bodies.
    ray_plan: int = 0  # Cells along a side of a learned plan of the map, which each ray reads as it crosses it.
    body_hidden: int = 0
    injector_hidden: int = 32
    injector_block: int = 1  # The field is added to this layer's output.
    field_downsample: int = 1

    # For the baselines. State tokens say in world coordinates what the field says in the camera's.
    state_hidden: int = 0  # Of the tokens, which are read after `injector_block`.
    views: int = 1  # That are generated jointly. A batch has all first views, then all second ones, and so on.
    side_by_side: bool = False  # The views form one wide frame, instead of having an embedding each.

    # With a pretrained backbone, each added path starts at zero. From scratch, paths and gates start open.
    from_scratch: bool = False
    dtype: Literal["float32", "bfloat16"] = "bfloat16"  # Of matrix products; weights and residuals are float32.
    remat: bool = True  # The backward pass computes each layer again from its input, which saves memory.
    remat_keeps: Literal["nothing", "attention", "products"] = "nothing"  # Results that it keeps instead.
    unroll: bool = False  # Unrolls the scan over layers, which is faster on a CPU.

    def __post_init__(self) -> None:
        sizes = self.dim, self.heads, self.ffn_dim, self.layers, self.patch, self.freq_dim, self.control_history
        if min(*sizes, self.views) < 1:
            raise ValueError("dim, heads, ffn_dim, layers, patch, freq_dim, control_history and views must be positive")
        if self.dim % (2 * self.heads):
            raise ValueError(f"dim ({self.dim}) must be a multiple of twice heads ({self.heads})")
        if self.state_hidden % (self.dim // self.heads):
            raise ValueError(f"state_hidden must be a multiple of a head's width, {self.dim // self.heads}")
        if self.ray_plan and not (self.ray_plan > 1 and self.ray_details):
            raise ValueError("ray_plan must be 0, or else at least 2 and go with ray_details")
        if (
            self.injector_hidden or self.state_hidden or self.body_hidden
        ) and not 0 <= self.injector_block < self.layers:
            raise ValueError(f"injector_block ({self.injector_block}) must be one of the {self.layers} layers")
