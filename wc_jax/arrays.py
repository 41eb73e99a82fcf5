"""The types of arrays. Shapes are jaxtyping's annotations, in the axis letters that `wc_jax` lists."""

from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Float

Array: TypeAlias = jax.Array | np.ndarray
"""An array of a pytree that is built on the host and used on a device."""

Params: TypeAlias = dict[str, Any]
"""A network's weights, as nested dicts by module."""

Latents: TypeAlias = Float[jax.Array, "B F H W C"]
Timesteps: TypeAlias = Float[jax.Array, "B F"]
Tokens: TypeAlias = Float[jax.Array, "B F S D"]
Heads: TypeAlias = Float[jax.Array, "B heads F S d"]
