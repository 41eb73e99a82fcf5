"""The types of arrays. Shapes are jaxtyping's annotations, in the axis letters that `wc_jax` lists."""

from typing import Any, TypeAlias

import jax
from jaxtyping import Float, PyTree

Array: TypeAlias = jax.Array | Any
"""An array of a pytree that is built with NumPy on the host and used on a device.

Mypy checks its uses as those of a `jax.Array`. The `Any` lets a NumPy array stand for one, as JAX does.
"""

Params: TypeAlias = dict[str, Any]
"""A network's weights, as nested dicts by module."""

Latents: TypeAlias = Float[jax.Array, "B F H W C"]
Timesteps: TypeAlias = Float[jax.Array, "B F"]
Tokens: TypeAlias = Float[jax.Array, "B F S D"]
Heads: TypeAlias = Float[jax.Array, "B heads F S d"]


def tree_bytes(tree: PyTree) -> int:
    """Returns the bytes of all arrays in `tree`, which may be only shapes."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
