import jax.numpy as jnp
import numpy as np
import pytest

from wc_jax.client.depths import DepthCache
from wc_jax.models.depth_head import neighbour_indices


def depth_of(numbers, triples):
    """Spells out the triple."""
    return (numbers[triples] @ jnp.array([10_000, 100, 1]))[:, None, None, None]


@pytest.mark.parametrize("recent", [4, 12])
def test_kept_depth_is_what_new_calls_would_give(recent):
    depths = DepthCache.start(depth_of, jnp.zeros(1, int), recent)
    frames = jnp.zeros(recent + 1, int)
    for start in range(1, 21, 4):
        depths = depths.add(depth_of, start + jnp.arange(4))
        frames = jnp.append(frames, start + jnp.arange(4))
        np.testing.assert_array_equal(depths.recent, depth_of(frames[-recent - 1 :], neighbour_indices(recent + 1))[1:])
        for count in (4, recent):
            np.testing.assert_array_equal(depths.alone(count), depth_of(frames[-count:], neighbour_indices(count)))
        assert depths.first.ravel().tolist() == [0, 1]
