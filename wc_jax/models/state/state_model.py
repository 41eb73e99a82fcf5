"""The state model, which estimates a player's position from its latents and controls. Every part is causal.

Modules take one sequence, without a batch axis, and have the names of the released tensors.
"""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Float

from wc_jax.models.layers import ZEROS, Mlp, conv3, group_norm
from wc_jax.models.state.cells import CellTable

MOVE_UNIT = 64.0  # The unit of the motion head's output, in u.


@dataclasses.dataclass(frozen=True)
class StateModelConfig:
    """The sizes of the state model. The defaults are the released model's."""

    window: int = 41  # Latent frames: 1 plus a client's whole blocks. The next window starts from the last of them.
    encoder_channels: tuple[int, ...] = (256, 384, 512, 512, 512)
    encoder_strides: tuple[int, ...] = (2, 1, 2, 1, 2)
    dim: int = 1280
    layers: int = 16
    heads: int = 16
    action_dim: int = 256
    action_layers: int = 4
    action_heads: int = 8
    grid_channels: tuple[int, int] = (192, 96)
    body: tuple[int, int] = (1024, 512)
    embeddings: tuple[int, int, int] = (64, 64, 16)  # The widths for the map, the cell and the sub-cell.
    stage_hidden: int = 512

    def __post_init__(self) -> None:
        if self.window < 2:
            raise ValueError(f"window must be at least 2, not {self.window}")


class Estimate(NamedTuple):
    """The state model's outputs for each of F latent frames."""

    move: Float[jax.Array, "F 3"]  # The displacement since the frame before, in u and world axes.
    place: Float[jax.Array, "F 3"]  # The position on the map.
    cell_logits: Float[jax.Array, "F cells"]
    sub_cell_logits: Float[jax.Array, "F sub_cells"]
    offset: Float[jax.Array, "F 3"]  # From the sub-cell's centre.


KVCaches = tuple[jax.Array, jax.Array]
"""The keys and values of the trunk and of the action encoder, each [layers, 2, window's tokens, width]."""


def empty_caches(config: StateModelConfig, ticks: int) -> KVCaches:
    """Returns the KV caches at the start of a window, for latent frames of `ticks` ticks each."""
    trunk = jnp.zeros((config.layers, 2, config.window, config.dim))
    actions = jnp.zeros((config.action_layers, 2, config.window * ticks, config.action_dim))
    return trunk, actions


def _flatten(x: jax.Array) -> jax.Array:
    return jnp.moveaxis(x, -1, 1).reshape(len(x), -1)


class CausalTransformer(nn.Module):
    """A pre-norm causal transformer with learnt positions. The shape of its KV cache sets its depth and length."""

    heads: int

    @nn.compact
    def __call__(self, x: jax.Array, caches: jax.Array, start: jax.Array | int) -> tuple[jax.Array, jax.Array]:
        """Runs the tokens `x` [n, width] at positions from `start` on. Returns the outputs and the updated `caches`."""
        count, width = x.shape
        length = caches.shape[2]
        x = x + jax.lax.dynamic_slice_in_dim(self.param("pos", ZEROS, (length, width)), start, count)
        mask = jnp.arange(length) <= start + jnp.arange(count)[:, None]
        written = []
        for index, past in enumerate(caches):
            name = f"layers_{index}"
            normed = nn.LayerNorm(1e-5, name=f"{name}_norm1")(x)
            q, k, v = jnp.split(nn.Dense(3 * width, name=f"{name}_in_proj")(normed), 3, -1)
            written.append(jax.lax.dynamic_update_slice_in_dim(past, jnp.stack([k, v]), start, 1))
            q, k, v = (y.reshape(len(y), self.heads, -1) for y in (q, *written[-1]))
            mixed = jax.nn.dot_product_attention(q, k, v, mask=mask[None]).reshape(count, width)
            x = x + nn.Dense(width, name=f"{name}_out_proj")(mixed)
            ffn = Mlp(4 * width, width, activation=nn.relu, name=f"{name}_ffn")
            x = x + ffn(nn.LayerNorm(1e-5, name=f"{name}_norm2")(x))
        return x, jnp.stack(written)


class PlaceHead(nn.Module):
    """Predicts each frame's position on the map from coarse to fine: its cell, its sub-cell and then an offset."""

    config: StateModelConfig
    table: CellTable
    maps: int

    @nn.compact
    def __call__(
        self, trunk: jax.Array, early: jax.Array, map_id: jax.Array, address: tuple[jax.Array, jax.Array] | None
    ) -> tuple[jax.Array, ...]:
        """Returns the fields of `Estimate` from `place` on, given the trunk's outputs and an `early` encoder map."""
        config = self.config
        table = self.table
        grid = early
        for index, channels, stride in zip((0, 3), config.grid_channels, (2, 1), strict=True):
            grid = nn.silu(group_norm(f"grid_conv_{index + 1}")(conv3(channels, f"grid_conv_{index}", stride)(grid)))
        map_rows = nn.Embed(self.maps, config.embeddings[0], name="map_embedding")(jnp.full(len(trunk), map_id))
        features = jnp.concatenate([trunk, early.mean((1, 2)), _flatten(grid), map_rows], -1)
        y = nn.silu(Mlp(*config.body, name="body")(features))

        cell_logits = jnp.where(table.on_map(map_id), nn.Dense(len(table.cells), name="cell_classifier")(y), -1e9)
        cell = cell_logits.argmax(-1) if address is None else address[0]
        y = jnp.concatenate([y, nn.Embed(len(table.cells), config.embeddings[1], name="cell_embedding")(cell)], -1)
        sub_cells = len(table.sub_cell_centres)
        sub_cell_logits = Mlp(config.stage_hidden, sub_cells, name="sub_cell_classifier")(y)
        sub_cell = sub_cell_logits.argmax(-1) if address is None else address[1]
        y = jnp.concatenate([y, nn.Embed(sub_cells, config.embeddings[2], name="sub_cell_embedding")(sub_cell)], -1)
        offset = table.offset_bound * jnp.tanh(Mlp(config.stage_hidden, 3, name="offset_regressor")(y))
        return table.decode(cell, sub_cell, offset), cell_logits, sub_cell_logits, offset


class StateModel(nn.Module):
    """A frame encoder and an action encoder, a causal transformer over their sum, and motion and place heads."""

    config: StateModelConfig
    table: CellTable
    maps: int

    @nn.compact
    def __call__(
        self,
        latents: jax.Array,
        ticks: jax.Array,
        map_id: jax.Array,
        *,
        caches: KVCaches | None = None,
        start: jax.Array | int = 0,
        address: tuple[jax.Array, jax.Array] | None = None,
    ) -> tuple[Estimate, KVCaches]:
        """Returns the estimates for `latents` [F, H, W, C] and their `ticks` [F, VQ, n], and the updated KV caches.

        `start` is the position of the first frame in the window. In training, `address` holds each frame's true cell
        and sub-cell, on which the place head's later stages are then conditioned (teacher forcing).
        """
        config = self.config
        frames, per_frame, _ = ticks.shape
        trunk_cache, action_cache = caches or empty_caches(config, per_frame)
        maps = [latents]
        for index, (channels, stride) in enumerate(zip(config.encoder_channels, config.encoder_strides, strict=True)):
            x = conv3(channels, f"encoder_blocks_{index}_0", stride)(maps[-1])
            maps.append(nn.silu(group_norm(f"encoder_blocks_{index}_1")(x)))
        tokens = nn.Dense(config.dim, name="encoder_proj")(_flatten(maps[-1]))

        actions = nn.Dense(config.action_dim, name="action_encoder_proj_in")(jax.lax.collapse(ticks, 0, 2))
        encode_actions = CausalTransformer(config.action_heads, name="action_encoder")
        actions, action_cache = encode_actions(actions, action_cache, start * per_frame)
        actions = actions.reshape(frames, per_frame, -1)
        pooled = jnp.concatenate([actions[:, -1], actions.mean(1)], -1)
        tokens += nn.Dense(config.dim, name="action_encoder_proj_out")(pooled)

        trunk, trunk_cache = CausalTransformer(config.heads, name="trunk")(tokens, trunk_cache, start)
        move = MOVE_UNIT * nn.Dense(3, kernel_init=ZEROS, name="motion_head")(trunk)
        place = PlaceHead(config, self.table, self.maps, name="place_head")(trunk, maps[2], map_id, address)
        return Estimate(move, *place), (trunk_cache, action_cache)
