"""Features for comparing pictures, which need no download: how well each place matches patches of real pictures.

Blur and speckle both spoil those matches, so one cannot make up for the other, as it can in a measure of contrast.
The patches are whitened first, as in Coates and Ng (2011), which lets faint texture and colour count beside edges.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt8

from wc_jax.arrays import Array

_SIDE = 8  # Of a patch, in pixels. Patches are taken at the full resolution and at half of it.
_STRIDE = 4  # Between patches, in pixels of the full resolution.
_POOLED = 4  # Patches along the side of a place.
_MOST_ROWS = 8  # Of places. A larger picture has some left out.
_SMALLEST = 2 * _SIDE + _STRIDE * (_POOLED - 1)
_SAMPLES = 8000
_DIRECTIONS = 48  # The principal components that are kept.
_ATOMS = 64
_NOISE = 10.0  # The variance, in squared levels out of 255, below which whitening magnifies no further.
_FLAT = 0.07  # A patch with less than this share of the usual contrast matches nothing.
_MATCH = 0.3  # The cosine from which a patch counts as like an atom.


class Dictionary(NamedTuple):
    """The real patches, called atoms, with which pictures are compared at one resolution."""

    whitening: Float[Array, "side side 3 directions"]
    atoms: Float[Array, "directions atoms"]


def _resolutions(frames: Array) -> tuple[jax.Array, jax.Array]:
    """Returns `frames` at both resolutions, cut so that their patches have the same centres."""
    padding = [(0, max(_SMALLEST - side, side % 2)) for side in frames.shape[1:3]]
    pixels = jnp.pad(frames, [(0, 0), *padding, (0, 0)], "edge").astype(jnp.float32)
    margin = _SIDE // 2
    return pixels[:, margin:-margin, margin:-margin], nn.avg_pool(pixels, (2, 2), (2, 2))


def _fit_one(pixels: np.ndarray, rng: np.random.Generator) -> Dictionary:
    everywhere = np.lib.stride_tricks.sliding_window_view(pixels, (_SIDE, _SIDE), (1, 2))
    patches = np.moveaxis(everywhere[*(rng.integers(n, size=_SAMPLES) for n in everywhere.shape[:3])], 1, -1)
    patches = (patches - patches.mean((1, 2), keepdims=True)).reshape(_SAMPLES, -1)
    variances, directions = np.linalg.eigh(np.cov(patches.T))
    whitening = directions[:, -_DIRECTIONS:] / np.sqrt(variances[-_DIRECTIONS:] + _NOISE)
    white = patches @ whitening
    lengths = np.linalg.norm(white, axis=1) + 1e-6
    chosen = rng.choice(_SAMPLES, _ATOMS, p=np.sqrt(lengths) / np.sqrt(lengths).sum())  # Few of them are flat.
    whitening = whitening.reshape(_SIDE, _SIDE, 3, _DIRECTIONS) / np.sqrt(np.square(lengths).mean())
    whitening -= whitening.mean((0, 1))
    return Dictionary(whitening.astype(np.float32), (white[chosen].T / lengths[chosen]).astype(np.float32))


def fit(frames: UInt8[np.ndarray, "T height width 3"]) -> list[Dictionary]:
    """Returns a dictionary for each resolution of some real `frames`. The same frames always give the same."""
    rng = np.random.default_rng(0)
    return [_fit_one(np.asarray(pixels), rng) for pixels in _resolutions(frames)]


def features(dictionaries: list[Dictionary], frames: UInt8[Array, "... height width 3"]) -> jax.Array:
    """Returns the features [..., places, 128] of `frames`."""
    found = []
    resolutions = _resolutions(frames.reshape(-1, *frames.shape[-3:]))
    for (whitening, atoms), pixels, stride in zip(dictionaries, resolutions, (_STRIDE, _STRIDE // 2), strict=True):
        layout = "NHWC", "HWIO", "NHWC"
        white = jax.lax.conv_general_dilated(
            pixels, whitening, (stride, stride), "VALID", dimension_numbers=layout, precision="highest"
        )
        cosines = white @ atoms * jax.lax.rsqrt(jnp.square(white).sum(-1, keepdims=True) + _FLAT**2)
        found.append(100 * nn.relu(jnp.abs(cosines) - _MATCH))
    matches = jnp.concatenate(found, -1)
    apart = _POOLED * -(-matches.shape[1] // (_POOLED * _MOST_ROWS))
    places = nn.avg_pool(matches, (_POOLED, _POOLED), (apart, apart))
    return places.reshape(*frames.shape[:-3], -1, places.shape[-1])
