"""A matrix with a low-rank adapter (LoRA). `wc_jax.training.parameters.adapters` chooses which matrices have one."""

import jax
from jax.typing import DTypeLike
from jaxtyping import Float

from wc_jax.models.layers import Kernel
from wc_jax.parallel.products import matmul


class Adapted(Kernel):
    """The matrix `base + down @ up`, of which only the two factors train."""

    base: Float[jax.Array, "*layers inputs outputs"]
    down: Float[jax.Array, "*layers inputs rank"]
    up: Float[jax.Array, "*layers rank outputs"]

    def times(self, x: jax.Array, dtype: DTypeLike) -> jax.Array:
        return matmul(x, self.base, dtype) + matmul(matmul(x, self.down, dtype), self.up, dtype)
