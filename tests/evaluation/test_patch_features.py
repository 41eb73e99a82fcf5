import functools

import jax
import numpy as np
import pytest
from scipy import ndimage

from tests.small import shipped_round
from wc_jax.evaluation import patch_features, pictures

features = jax.jit(patch_features.features)


@functools.cache
def recording():
    """Returns every fourth frame of four views, and the dictionaries of those frames."""
    frames = np.stack([shipped_round().video(slot, (120, 160), 48)[::4] for slot in range(4)])
    return frames, patch_features.fit(np.concatenate(frames))


def distances(changed):
    frames, dictionaries = recording()
    both = frames, changed.clip(0, 255).round().astype(np.uint8)
    real, fake = (np.reshape(features(dictionaries, x), (-1, 128)) for x in both)
    return np.array([pictures.frechet(real, fake), pictures.paired_distance(real, fake)])


def blurred(x, amount):
    return ndimage.gaussian_filter(x, 0.6 * amount, axes=(2, 3))


def speckled(x, amount):
    return x + np.random.default_rng(0).normal(0, 4 * amount, (*x.shape[:-1], 1))


def frozen(x, amount):
    return x[:, np.minimum(np.arange(12), 12 - 4 * amount)]


def tinted(x, amount):
    return x * (1 + amount * np.array([0.1, 0, -0.1]))


@pytest.mark.parametrize("damage", [blurred, speckled, frozen, tinted])
def test_both_distances_grow_with_damage(damage):
    found = [distances(damage(recording()[0].astype(np.float32), amount)) for amount in range(4)]
    assert found[0] == pytest.approx(0, abs=1e-3)
    assert (np.diff(found, axis=0) > 0).all()


def test_grain_does_not_make_up_for_blur():
    """The grain has the strength and the size of the detail that is lost."""
    frames = recording()[0].astype(np.float32)
    smooth = blurred(frames, 1)
    lost = np.fft.rfft2(frames - smooth, axes=(2, 3))
    phases = np.exp(2j * np.pi * np.random.default_rng(0).random((*lost.shape[:-1], 1)))
    assert (distances(smooth + np.fft.irfft2(lost * phases, axes=(2, 3))) > distances(smooth)).all()


@pytest.mark.parametrize("size", [(2, 2), (8, 8), (9, 31), (45, 33), (384, 672)])
def test_a_blank_picture_of_any_size_has_finite_features_at_a_few_places(size):
    frames = np.zeros((1, *size, 3), np.uint8)
    found = features(patch_features.fit(frames), frames)
    assert 1 <= found.shape[1] <= 8 * 14
    assert np.isfinite(found).all()
