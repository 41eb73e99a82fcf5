import jax.numpy as jnp
import numpy as np
import pytest

from wc_jax.client.depths import DepthCache
from wc_jax.models.state.depth_head import neighbour_indices


def depth_of(numbers, triples):
    """Spells out the triple."""
    return (numbers[triples] @ jnp.array([10_000, 100, 1]))[:, None, None, None]


@pytest.mark.parametrize(("recent", "block"), [(4, 4), (12, 4), (4, 2), (1, 1), (3, 1)])
def test_kept_depth_is_what_new_calls_would_give(recent, block):
    depths = DepthCache.start(depth_of, jnp.zeros(1, int), recent=recent, block=block)
    frames = jnp.zeros(recent + 1, int)
    for start in range(1, 21, block):
        depths = depths.add(depth_of, start + jnp.arange(block))
        frames = jnp.append(frames, start + jnp.arange(block))
        np.testing.assert_array_equal(depths.recent, depth_of(frames[-recent - 1 :], neighbour_indices(recent + 1))[1:])
        for count in (block, recent) if block > 1 else (1,):  # A block of one is read without its successor.
            np.testing.assert_array_equal(depths.alone(count), depth_of(frames[-count:], neighbour_indices(count)))
        assert depths.first.ravel().tolist() == [0, 1]
