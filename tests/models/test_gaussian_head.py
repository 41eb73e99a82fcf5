import numpy as np
import pytest

from wc_jax.models.extensions.gaussian_head import GaussianHead


@pytest.mark.parametrize("sigma", [0.0, 0.1, 0.6, 1.0])
def test_the_flow_is_the_best_guess_for_latents_of_that_mean_and_spread(sigma):
    """No function of the noisy latents tells more, and here the best is a line, so its error is orthogonal to both."""
    clean, noise = np.random.default_rng(0).normal([[1.5], [0]], [[0.3], [1]], (2, 200_000))[..., None]
    noisy = (1 - sigma) * clean + sigma * noise
    predicted = np.broadcast_to([1.5, np.log(0.3)], (len(clean), 2))
    error = GaussianHead().flow(predicted, noisy, sigma, None) - (noise - clean)
    assert abs(error.mean()) < 0.01
    assert abs((error * (noisy - noisy.mean())).mean()) < 0.01
