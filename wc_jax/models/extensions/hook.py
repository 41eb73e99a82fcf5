"""The one interface through which an extension changes the generator."""

import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from wc_jax.game import Game
from wc_jax.game.clock import Clock
from wc_jax.models.inputs import ConditioningConfig, Conditions, Embeddings
from wc_jax.models.layers import RopeTable
from wc_jax.world.frames import Frames, PlayerInfo
from wc_jax.world.table import PlayerTable


class WindowView(NamedTuple):
    """One window of a batch, as an extension is shown it."""

    game: Game
    config: ConditioningConfig
    clock: Clock
    grid: tuple[int, int]  # Of tokens.
    extent: Float[jax.Array, "2 3"]  # The lowest and the highest position at which players have stood on this map.
    centre: Float[jax.Array, "3"]  # The middle of the map, at eye level.
    ray_unit: jax.Array | float  # The length that rays are measured in.
    causal_block: int | None  # The frames in a block, or None if the model is bidirectional.
    info: PlayerInfo
    frames: Frames  # Without their latents, which in training include the answer.
    context: Float[jax.Array, "G H W C"]  # The latents of the first G frames. A frame may read those of earlier blocks.
    anchor: Float[jax.Array, "4 4"] | None  # The camera to which rays are relative, if there are rays.
    shows_players: bool  # It is false while the field is turned off.

    @property
    def players(self) -> PlayerTable:
        """Every player's states and inputs, [F, P]."""
        return self.frames.players

    @property
    def slot(self) -> jax.Array:
        """Which of the players is the viewer."""
        return self.info.slot

    @property
    def tan_half_fov(self) -> jax.Array:
        """Each frame's field of view, [F, 2]. A window's padding has zeros, which are replaced."""
        tan_half_fov = self.frames.controls.tan_half_fov
        return jnp.where(tan_half_fov > 0, tan_half_fov, 1)

    @property
    def moves(self) -> jax.Array:
        """How far each player has moved in each latent frame, [F, P, 3].

        A window's blocks need not follow each other in time, so the first frame of each repeats the move of the second.
        A block of one frame has no second, and shows any gap before it as a jump.
        """
        position = self.players.states.position
        frames = np.arange(len(position))
        block = self.clock.block
        later = np.minimum(frames + (frames % block == 1), frames[-1])
        return position[later] - position[np.maximum(later - 1, 0)]


@dataclasses.dataclass(frozen=True)
class Hook:
    """The places at which the generator can be changed. Each method returns its first argument, changed or not.

    This class changes nothing, and so gives the paper's generator. An extension overrides the methods that it needs.
    """

    def inputs(self, conditions: Conditions, view: WindowView) -> Conditions:
        """Adds to the conditions of one window, which have no batch axis yet."""
        return conditions

    def blank_inputs(self, conditions: Conditions, game: Game, latent_channels: int) -> Conditions:
        """Adds placeholders for what `inputs` adds, to the dummy batch from which the weights are initialised."""
        return conditions

    def ray_features(self, features: jax.Array, conditions: Conditions, module: nn.Module) -> jax.Array:
        """Changes the input [B, F, h, w, n] of the ray embedding's MLP. New weights belong to `module`."""
        return features

    def field(self, field: jax.Array) -> jax.Array:
        """Changes the field [B, F, h, w, n] just before the state injector."""
        return field

    def embed(self, embeddings: Embeddings, conditions: Conditions, module: nn.Module) -> Embeddings:
        """Adds to the embeddings. It runs inside `module`, the `Conditioner`, so it may create submodules."""
        return embeddings

    def latents(self, latents: jax.Array, sigma: jax.Array, cond: Embeddings) -> jax.Array:
        """Changes the noisy latents [B, F, H, W, C] that the DiT embeds. `sigma` broadcasts against them."""
        return latents

    def output_channels(self, channels: int) -> int:
        """Changes the number of values that the DiT predicts for a latent cell. `flow` must turn them back into C."""
        return channels

    def flow(self, flow: jax.Array, latents: jax.Array, sigma: jax.Array, cond: Embeddings) -> jax.Array:
        """Changes the flow that the DiT has predicted. `latents` are the noisy ones, unchanged."""
        return flow

    def rope(self, table: RopeTable, frames: jax.Array, grid: tuple[int, int], batch: int) -> RopeTable:
        """Changes the RoPE table of a `grid` of tokens at the positions `frames`."""
        return table

    def before_layer(self, x: jax.Array, cond: Embeddings) -> jax.Array:
        """Changes the tokens [B, F, S, D] that enter each layer."""
        return x

    def keys_values(self, keys_values: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        """Changes the keys and values [B, heads, F, S, d] that self-attention reads."""
        return keys_values

    def after_layer(self, x: jax.Array, cond: Embeddings, injects: jax.Array) -> jax.Array:
        """Changes the tokens that leave each layer. `injects` is true in the one after which the field is added."""
        return x


NO_HOOK = Hook()


def _in_turn(name: str) -> Any:
    """Returns a method of `Chain` that passes a value through the method `name` of each hook in turn."""

    def method(self: "Chain", value: Any, *context: Any) -> Any:
        for hook in self.hooks:
            value = getattr(hook, name)(value, *context)
        return value

    return method


@dataclasses.dataclass(frozen=True)
class Chain(Hook):
    """Several extensions as one hook. Each is given what the one before it returned."""

    hooks: tuple[Hook, ...]

    inputs = _in_turn("inputs")
    blank_inputs = _in_turn("blank_inputs")
    ray_features = _in_turn("ray_features")
    field = _in_turn("field")
    embed = _in_turn("embed")
    latents = _in_turn("latents")
    output_channels = _in_turn("output_channels")
    flow = _in_turn("flow")
    rope = _in_turn("rope")
    before_layer = _in_turn("before_layer")
    keys_values = _in_turn("keys_values")
    after_layer = _in_turn("after_layer")
