"""Changes to the player state field: further channels, and the coarse field of the paper's ablation.

To add a channel, write a function like `speed`, list it in `EXTRA_CHANNELS`, and name it in a config's
`model.generator.field_channels`. docs/extending.md goes through that.
"""

import ast
import dataclasses
import hashlib
import inspect
import textwrap
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.game import Game
from wc_jax.models.extensions.hook import Hook, WindowView
from wc_jax.models.inputs import Conditions
from wc_jax.world.field import splat_players

Channel = Callable[[WindowView], jax.Array]
"""Takes a window, and returns a value of a magnitude near 1 for each of its frames and players, [F, P]."""


def speed(view: WindowView) -> jax.Array:
    """Returns how fast each player moves, as a fraction of the game's top speed."""
    seconds = view.clock.video_per_latent / view.clock.fps
    return jnp.minimum(jnp.linalg.norm(view.moves, axis=-1) / seconds / (view.game.speed_limit / 2), 1)


EXTRA_CHANNELS: dict[str, Channel] = {"speed": speed}


def fingerprints(names: Sequence[str]) -> dict[str, str]:
    """Returns a hash of each channel's code, which runs and bundles keep. Comments and the docstring do not count."""
    hashes = {}
    for name in names:
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(EXTRA_CHANNELS[name]))).body
        code = [ast.unparse(line) for line in getattr(function, "body", [function]) if not isinstance(line, ast.Expr)]
        hashes[f"channel {name}"] = hashlib.sha256(repr(code).encode()).hexdigest()
    return hashes


@dataclasses.dataclass(frozen=True)
class ExtraChannels(Hook):
    """Appends channels to the field. Each player's value is drawn where that player is, like the paper's channels."""

    names: tuple[str, ...]

    def inputs(self, conditions: Conditions, view: WindowView) -> Conditions:
        if conditions.field is None:
            return conditions
        players = view.frames.players
        values = {name: EXTRA_CHANNELS[name](view) for name in self.names}
        for name, value in values.items():
            if jnp.shape(value) != players.states.shape:
                raise ValueError(f"the channel {name!r} must be [F, P], {players.states.shape}, not {jnp.shape(value)}")
        splats = splat_players(
            view.game,
            view.config.field,
            players,
            view.frames.visible,
            view.info,
            grid=view.grid,
            causal_block=view.causal_block,
        )
        channels = splats.paint(jnp.stack(list(values.values()), -1, dtype=jnp.float32))
        if not view.shows_players:
            channels = jnp.zeros_like(channels)
        return conditions.replace(field=jnp.concatenate([conditions.field, channels], -1))

    def blank_inputs(self, conditions: Conditions, game: Game, latent_channels: int) -> Conditions:
        assert conditions.field is not None
        return conditions.replace(field=jnp.pad(conditions.field, [(0, 0)] * 4 + [(0, len(self.names))]))


@dataclasses.dataclass(frozen=True)
class CoarseField(Hook):
    """Max-pools the field in cells of `size` tokens a side, from the top left, and copies each cell back."""

    size: int

    def field(self, field: jax.Array) -> jax.Array:
        rows, columns = field.shape[-3:-1]
        cell = self.size, self.size
        padding = (0, -rows % self.size), (0, -columns % self.size)
        pooled = nn.max_pool(jax.lax.collapse(field, 0, -3), cell, cell, padding)
        pooled = pooled[..., np.arange(rows) * pooled.shape[-3] // rows, :, :]
        return pooled[..., np.arange(columns) * pooled.shape[-2] // columns, :].reshape(field.shape)
