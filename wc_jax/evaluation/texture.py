"""A fixed feature space for comparing videos as distributions. It has no weights, so it needs no download.

Each feature is the logarithm of a region's contrast at one scale and in one direction. Blur lowers the fine scales,
noise raises them, and a frozen or flickering picture changes the contrast over time.
"""

import chex
import jax
import jax.numpy as jnp

_REGIONS = 3  # Along each side of a frame.
_SCALES = 4  # Each has half the resolution of the one before.
_FLOOR = 0.5  # In levels out of 255. Contrast below this is invisible, and counts as none.


def _region_means(x: jax.Array) -> jax.Array:
    """Averages [B, T, height, width, c] to [B, T, regions, regions, c]."""
    return jax.image.resize(x, (*x.shape[:2], _REGIONS, _REGIONS, x.shape[-1]), "linear", precision="highest")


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
        half = [max(side // 2, 2) for side in pixels.shape[2:4]]
        pixels = jax.image.resize(pixels, (*pixels.shape[:2], *half, 3), "linear", precision="highest")
    return jax.lax.collapse(jnp.concatenate(features, -1), 1, 4)
