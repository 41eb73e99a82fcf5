"""Recall: each column of the map's image looks up what earlier frames of its window showed at the same place.

The map's tables hold what never changes. What differs from round to round, such as a wall's paint, is only in frame 0,
the memory block and the recent frames. A large DiT learns to find it there by attention. A small one hardly does,
because it must first learn which tokens show the same wall. The floor plan already says so.
"""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from wc_jax.models.layers import FAN_IN, ZEROS, Mlp

_SAMPLES = 5  # Samples across a token.
_CHANNELS = 4
_KEY_CHANNELS = 8
_HEIGHT = 0.2  # Where a wall is sampled, in half heights of a strip above its middle. That is over most heads.
_REACH = 1.2  # The standard deviation of the distance over which a sample counts, in body widths.
_NOTHING = -2.0  # The logit of having seen nothing at a place.


class Columns(NamedTuple):
    """Where the columns of a batch's frames meet their walls."""

    codes: Float[jax.Array, "B F columns n"]  # The map's features there.
    place: Float[jax.Array, "B F columns 2"]  # In body widths.
    column: Int[jax.Array, "B F h x"]  # The column that each of x samples along a row of tokens lies in.
    height: Float[jax.Array, "B F h x"]  # The height in that column's strip, from -1 to 1.


def sample_grid(pixels: tuple[int, ...], grid: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows and columns at which an image of `pixels` is sampled, for a `grid` of tokens."""
    counts = grid[0], _SAMPLES * grid[1]
    rows, columns = ((2 * np.arange(n) + 1) * side // (2 * n) for n, side in zip(counts, pixels, strict=True))
    return rows[:, None], columns


class Recall(nn.Module):
    """Attends from every column to samples of the frames in earlier blocks, chiefly by their distance on the map."""

    hidden: int
    block: int  # Latent frames in a block.
    in_order: bool = False  # Whether the first frame that shows a place hides the later ones, or all are averaged.

    @nn.compact
    def __call__(self, columns: Columns, seen: jax.Array) -> jax.Array:
        """Returns features [B, F, columns, n], given the tokens `seen` [B, G, h, w, c] of the first G frames."""
        frames = columns.place.shape[1]
        earlier = jax.tree.map(lambda x: x[:, : seen.shape[1]], columns)
        nearest = jnp.abs(earlier.height - _HEIGHT).argmin(2, keepdims=True)
        row = (nearest == np.arange(seen.shape[2])[:, None]).astype(int)
        colour = nn.Dense(_SAMPLES * _CHANNELS, kernel_init=FAN_IN, name="colour")(seen)
        colour = (row[..., None] * colour.reshape(*row.shape, _CHANNELS)).sum(2)
        column = (row * earlier.column).sum(2)[..., None]
        codes, place = (jnp.take_along_axis(x, column, 2, mode="clip") for x in (earlier.codes, earlier.place))

        mlp = Mlp(self.hidden, _CHANNELS + _KEY_CHANNELS, out_init=ZEROS, name="sample")
        change, keys = jnp.split(mlp(jnp.concatenate([colour, codes], -1)), [_CHANNELS], -1)
        queries = 1 + nn.Dense(_KEY_CHANNELS, kernel_init=FAN_IN, name="query")(columns.codes)
        values, keys, place = (jax.lax.collapse(x, 1, 3) for x in (colour + change, keys, place))
        gap = sum(jnp.square(columns.place[..., axis, None] - place[:, None, None, :, axis]) for axis in range(2))
        logits = jnp.einsum("bfxk,bsk->bfxs", queries, keys).clip(max=10) - gap / (2 * _REACH**2)

        blocks = -(-np.arange(frames) // self.block)
        allowed = (blocks[: seen.shape[1]] < blocks[:, None]).repeat(column.shape[2], 1)
        weights = jnp.where(allowed[:, None] & (logits > -30), jnp.exp(logits - _NOTHING), 0)
        values = jnp.concatenate([values, jnp.ones_like(values[..., :1])], -1)
        groups = seen.shape[1] if self.in_order else 1
        weights = weights.reshape(*weights.shape[:-1], groups, -1)
        sums = jnp.einsum("bfxgs,bgsc->gbfxc", weights, values.reshape(len(values), groups, -1, values.shape[-1]))
        return functools.reduce(lambda front, back: front + (1 - front[..., -1:]) * back, sums / (1 + sums[..., -1:]))
