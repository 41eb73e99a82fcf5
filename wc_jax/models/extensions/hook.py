"""The one interface through which an extension changes the generator."""

import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax

from wc_jax.game import Game
from wc_jax.models.inputs import ConditioningConfig, Conditions, Embeddings
from wc_jax.models.layers import RopeTable
from wc_jax.world.frames import Frames, PlayerInfo


class WindowView(NamedTuple):
    """One window of a batch, with all that an extension needs to compute its inputs."""

    game: Game
    config: ConditioningConfig
    grid: tuple[int, int]  # The token grid, (h, w).
    block_causal: bool
    info: PlayerInfo
    frames: Frames
    anchor: jax.Array | None  # [4, 4]: the camera to which rays are relative, if there are rays.
    shows_players: bool  # It is false while the field is turned off.


@dataclasses.dataclass(frozen=True)
class Hook:
    """The places at which the generator can be changed. Each method returns its first argument, changed or not.

    This class changes nothing, and so gives the paper's generator. An extension overrides the methods that it needs.
    """

    def inputs(self, conditions: Conditions, view: WindowView) -> Conditions:
        """Adds to the conditions of one window, which have no batch axis yet."""
        return conditions

    def blank_inputs(self, conditions: Conditions, game: Game) -> Conditions:
        """Adds placeholders for what `inputs` adds, to the dummy batch from which the weights are initialised."""
        return conditions

    def ray_features(self, features: jax.Array, conditions: Any, module: nn.Module) -> jax.Array:
        """Changes the input [B, F, h, w, n] of the ray embedding's MLP. New weights belong to `module`."""
        return features

    def field(self, field: jax.Array) -> jax.Array:
        """Changes the field [B, F, h, w, n] just before the state injector."""
        return field

    def embed(self, embeddings: Embeddings, conditions: Conditions, module: Any) -> Embeddings:
        """Adds to the embeddings. It runs inside `module`, the `Conditioner`, so it may create submodules."""
        return embeddings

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
    rope = _in_turn("rope")
    before_layer = _in_turn("before_layer")
    keys_values = _in_turn("keys_values")
    after_layer = _in_turn("after_layer")
