"""Everything that is known about a run of latent frames in one player's view. Every array starts with F."""

from typing import Any, TypeVar

import flax.struct
import jax
import jax.numpy as jnp

from wc_jax import geometry
from wc_jax.game import Game
from wc_jax.world.table import PlayerTable

Tree = TypeVar("Tree")


@flax.struct.dataclass
class Controls:
    """A player's own input. Latent frame 0 repeats its one video frame four times."""

    buttons: jax.Array  # [F, 4, buttons]
    turns: jax.Array  # [F, 4, 2]: pitch and yaw, mu-law encoded and not clipped
    weapon: jax.Array  # [F, 4]
    signals: jax.Array  # [F, 5]: flash, flash valid, scope on, scope level, scope valid
    tans: jax.Array  # [F, 2]: of half the field of view, which a scope narrows


@flax.struct.dataclass
class Frames:
    latents: jax.Array  # [F, H, W, C]
    controls: Controls
    cameras: jax.Array  # [F, 4, 4]
    players: PlayerTable
    visible: jax.Array  # [F, P]: seen in any of the frame's video frames


@flax.struct.dataclass
class Seat:
    """What stays fixed for a player through a round."""

    slot: jax.Array
    teams: jax.Array  # [P]
    map_id: jax.Array


@flax.struct.dataclass
class Window:
    """What a generator is shown. A batch is a window with B in front of every array."""

    seat: Seat
    frames: Frames


def take(tree: Tree, index: Any) -> Tree:
    return jax.tree.map(lambda x: x[index], tree)


def concatenate(*trees: Tree) -> Tree:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *trees)


def state_cameras(game: Game, states: jax.Array) -> jax.Array:
    """The cameras of state rows [..., 6]."""
    return geometry.camera(states[..., :3], states[..., 3], states[..., 4], game.eye_height)
