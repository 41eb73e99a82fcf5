import numpy as np
import pytest

from tests.small import shipped_round
from wc_jax.evaluation.pictures import frame_error, psnr
from wc_jax.models.autoencoders.patches import PatchAutoencoder
from wc_jax.training.fitting.autoencoder import fit
from wc_jax.weights import bundle


@pytest.fixture(scope="module")
def video():
    return shipped_round().video(0, (120, 160), 161)


@pytest.fixture(scope="module")
def shipped():
    return bundle.load(bundle.DEFAULT).autoencoder


def round_trip(autoencoder, video):
    return psnr(frame_error(np.asarray(autoencoder.decode(autoencoder.encode(video[None]))[0][0]), video))


def test_a_streamed_decode_equals_a_whole_one(shipped, video):
    latents = shipped.encode(video[None, :13])
    state = None
    parts = []
    for block in np.split(latents, [1, 5, 9], axis=1):
        frames, state = shipped.decode(block, state)
        parts.append(frames)
    difference = np.abs(np.concatenate(parts, 1).astype(int) - np.asarray(shipped.decode(latents)[0]))
    assert difference.max() <= 1  # A value may round the other way.
    assert difference.mean() < 1e-3


def test_frame_0_is_encoded_alone(shipped, video):
    np.testing.assert_allclose(shipped.encode(video)[:1], shipped.encode(video[:1]), atol=1e-4)


def test_the_shipped_autoencoder_keeps_the_picture(shipped, video):
    assert round_trip(shipped, video) > 27


def test_fitting_gives_unit_latents_that_keep_another_view():
    video = shipped_round().video(0, (72, 96), 161)
    frames = shipped_round().video(1, (72, 96), 401)
    clips = frames[4 * np.arange(100)[:, None] + np.arange(5)]
    fitted = fit(PatchAutoencoder(hidden=8), clips, np.zeros((100, 4, 72, 96), bool), steps=20)
    assert np.std(fitted.encode(frames)) == pytest.approx(1, abs=0.1)
    assert round_trip(fitted, video) > 23
