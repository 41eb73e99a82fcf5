import numpy as np
import pytest

from tests.small import assert_close, normal
from wc_jax.models.extensions.gaussian_head import GaussianHead, Normal


@pytest.mark.parametrize("sigma", [0.0, 0.3, 0.9, 1.0])
def test_the_flow_of_normal_latents_has_this_mean_and_deviation(sigma):
    clean = 1.5 + 0.4 * normal(100_000, 1)
    noise = normal(100_000, 1, seed=1)
    noisy = (1 - sigma) * clean + sigma * noise
    expected, deviation = Normal(1.5, 0.4).flow(noisy, sigma)
    error = noise - clean - expected
    assert_close((error.mean(), (error * noisy).mean(), error.std()), (0, 0, deviation), 0.02)
    assert_close(GaussianHead().flow(np.array([1.5, np.log(0.4)]), noisy, sigma, None), expected)
