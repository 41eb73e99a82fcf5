"""A fixed feature space for comparing videos as distributions. It has no weights, so it needs no download.

Each feature is the logarithm of a region's contrast at one scale and in one direction. Blur lowers the fine scales,
noise raises them, and a frozen or flickering video changes the contrast over time.
"""

import math

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

_REGIONS = 3  # Along each side of a frame.
_SCALES = 4  # Each has half the resolution of the one before.
_FLOOR = 0.5  # In levels out of 255. Contrast below this is invisible, and counts as none.


def _parts(length: int) -> list[slice]:
    """Returns the regions along a side. They overlap by a pixel where they do not divide it, so none is empty."""
    return [slice(n * length // _REGIONS, math.ceil((n + 1) * length / _REGIONS)) for n in range(_REGIONS)]


def _region_means(x: jax.Array) -> jax.Array:
    """Averages [B, T, height, width, c] to [B, T, regions, regions, c]."""
    rows = jnp.stack([x[:, :, part].mean(2) for part in _parts(x.shape[2])], 2)
    return jnp.stack([rows[:, :, :, part].mean(3) for part in _parts(x.shape[3])], 3)


def _halved(pixels: jax.Array) -> jax.Array:
    """Averages pairs of rows and of columns, but leaves at least two of each."""
    window = tuple(2 if side >= 4 else 1 for side in pixels.shape[2:4])
    return nn.avg_pool(pixels, window, window)


def _log_contrast(differences: jax.Array) -> jax.Array:
    return jnp.log(_FLOOR + _region_means(jnp.abs(differences)))


def texture_features(video: jax.Array) -> jax.Array:
    """Returns features [B, n, 19] of uint8 `video` [B, T, height, width, 3].

    There is a row for each region of each frame after the first. It holds the region's mean colour and, for each scale,
    the contrast of brightness across, down and over time, and the contrast of colour.
    """
    chex.assert_shape(video, (None, None, None, None, 3))
    pixels = video.astype(jnp.float32)
    features = [_region_means(pixels[:, 1:]) / 64]
    for _ in range(_SCALES):
        brightness = pixels.mean(-1, keepdims=True)
        colour = (pixels - brightness)[:, 1:]
        features += [
            _log_contrast(jnp.diff(brightness[:, 1:], axis=3)),
            _log_contrast(jnp.diff(brightness[:, 1:], axis=2)),
            _log_contrast(jnp.diff(brightness, axis=1)),
            _log_contrast(jnp.diff(colour, axis=3)).mean(-1, keepdims=True),
        ]
        pixels = _halved(pixels)
    return jax.lax.collapse(jnp.concatenate(features, -1), 1, 4)
