"""The sizes of the paper's generator."""

import dataclasses
from typing import Literal

from wc_jax.parallel import products, splash


@dataclasses.dataclass(frozen=True, kw_only=True)
class DiTConfig:
    """The sizes and settings of the DiT. The defaults are the released model's, and a module of width 0 is left out."""

    dim: int = 3072
    heads: int = 24
    ffn_dim: int = 14336
    layers: int = 30
    patch: int = 2
    frames_per_block: int = 4  # The latent frames that a block-causal model denoises together. No weight depends on it.
    freq_dim: int = 256
    eps: float = 1e-6
    text_len: int = 512
    text_dim: int = 4096  # With 0, there is no prompt and no cross-attention.

    control_hidden: int = 1024
    control_history: int = 5  # Latent frames of controls that each frame reads.
    weapon_dim: int = 32
    adaln_rank: int = 128
    signal_hidden: int = 128
    ray_hidden: int = 3072
    injector_hidden: int = 32
    injector_block: int = 1  # The field is added to this layer's output.

    # With a pretrained backbone, each added path starts at zero. From scratch, paths and gates start open.
    from_scratch: bool = False
    dtype: Literal["float32", "bfloat16"] = "bfloat16"  # For matrix products. Training keeps all else in float32.
    remat: bool = True  # The backward pass computes each layer again from its input, which saves memory.
    remat_keeps: Literal["nothing", "attention", "products"] = "nothing"  # The results that remat saves.
    unroll: bool = False  # Unrolls the scan over layers, which is faster on a CPU.
    splash_block: int = splash.BLOCK  # The most queries or keys that a TPU's attention holds in fast memory.

    def __post_init__(self) -> None:
        for key in ("dim", "heads", "ffn_dim", "layers", "patch", "frames_per_block", "freq_dim", "control_history"):
            if getattr(self, key) < 1:
                raise ValueError(f"{key} must be positive, not {getattr(self, key)}")
        if self.dim % (2 * self.heads):
            raise ValueError(f"dim ({self.dim}) must be a multiple of twice heads ({self.heads})")
        if self.splash_block < 2 * splash.LANES or self.splash_block % splash.LANES:
            raise ValueError(f"splash_block ({self.splash_block}) must be a multiple of {splash.LANES}, from 256 on")
        if self.injector_hidden:
            self.require_injector_block()

    @property
    def head_dim(self) -> int:
        """The width of one attention head."""
        return self.dim // self.heads

    @property
    def types(self) -> products.Types:
        """The types of the products' operands and results, which `dtype` and the hardware decide."""
        return products.types(self.dtype)

    def require_injector_block(self) -> None:
        """Raises an error unless `injector_block` names a layer."""
        if not 0 <= self.injector_block < self.layers:
            raise ValueError(f"injector_block ({self.injector_block}) must be one of the {self.layers} layers")
