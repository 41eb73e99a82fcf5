"""Random weights, for timing a model or rehearsing a run without its files."""

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.arrays import Params


def random_params(shapes: Params, dtype: str = "float32") -> Params:
    """Returns random weights of these `shapes` on the host, quickly. No array is zero, and norms' scales are near 1."""
    noise = np.random.default_rng(0).uniform(-1, 1, 1_000_003).astype(np.float32)

    def draw(path: tuple, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        mean = 1 if path[-1].key == "scale" else 0
        spread = leaf.shape[-2] ** -0.5 if path[-1].key == "kernel" else 0.05
        return np.resize((mean + spread * noise[: leaf.size]).astype(jnp.dtype(dtype)), leaf.shape)

    return jax.tree.map_with_path(draw, shapes)
