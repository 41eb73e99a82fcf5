import functools

import numpy as np
import pytest
from scipy import ndimage

from tests.small import shipped_round
from wc_jax.evaluation import pictures
from wc_jax.evaluation.texture import texture_features


@functools.cache
def halves():
    """Returns two sets of clips that share no frame."""
    frames = np.stack([shipped_round().video(slot, (72, 96), 160) for slot in range(4)])
    clips = frames.reshape(-1, 5, *frames.shape[2:])
    return clips[::2], clips[1::2]


def distance(change):
    ours, theirs = halves()
    changed = np.clip(change(theirs.astype(np.float32)), 0, 255).round().astype(np.uint8)
    return pictures.frechet(*(np.reshape(texture_features(x), (-1, 19)) for x in (ours, changed)))


@pytest.mark.parametrize(
    "damage",
    [
        lambda x, amount: ndimage.gaussian_filter(x, 0.6 * amount, axes=(2, 3)),
        lambda x, amount: x + np.random.default_rng(0).normal(0, 3 * amount, x.shape),
        lambda x, amount: x + amount / 3 * (x[:, :1] - x),
    ],
    ids=["blur", "noise", "freezing"],
)
def test_the_distance_grows_with_damage(damage):
    distances = [distance(functools.partial(damage, amount=amount)) for amount in range(4)]
    assert distances == sorted(distances)
    assert distances[-1] > 20 * distances[0]


@pytest.mark.parametrize("size", [(2, 2), (8, 8), (9, 31)])
def test_features_are_finite_at_any_size(size):
    features = texture_features(np.zeros((1, 3, *size, 3), np.uint8))
    assert features.shape == (1, 2 * 9, 19)
    assert np.isfinite(features).all()
