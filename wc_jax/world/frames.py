"""Everything that is known about a run of latent frames in one player's view. Every array starts with F."""

from typing import Any, TypeVar

import flax.struct
import jax
import jax.numpy as jnp

from wc_jax import geometry
from wc_jax.arrays import Array
from wc_jax.game import Game
from wc_jax.world.table import PlayerTable

Tree = TypeVar("Tree")


class Controls(flax.struct.PyTreeNode):
    """A player's own input. Latent frame 0 repeats its one video frame four times."""

    buttons: Array  # [F, 4, buttons]
    turns: Array  # [F, 4, 2]: pitch and yaw, mu-law encoded and not clipped
    weapon: Array  # [F, 4]
    signals: Array  # [F, 5]: flash, flash valid, scope on, scope level, scope valid
    tans: Array  # [F, 2]: of half the field of view, which a scope narrows
    ticks: Array = None  # [F, 4Q, all buttons + 3]: as the state model takes them


class Frames(flax.struct.PyTreeNode):
    latents: Array  # [F, H, W, C]
    controls: Controls
    cameras: Array  # [F, 4, 4]
    players: PlayerTable
    visible: Array  # [F, P]: seen in any of the frame's video frames


class Seat(flax.struct.PyTreeNode):
    """What stays fixed for a player through a round."""

    slot: Array
    teams: Array  # [P]
    map_id: Array


class Window(flax.struct.PyTreeNode):
    """What a generator is shown. A batch is a window with B in front of every array."""

    seat: Seat
    frames: Frames


def take(tree: Tree, index: Any) -> Tree:
    return jax.tree.map(lambda x: x[index], tree)


def concatenate(*trees: Tree) -> Tree:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *trees)


def state_cameras(game: Game, states: Array) -> jax.Array:
    """The cameras of state rows [..., 6]."""
    return geometry.camera(states[..., :3], states[..., 3], states[..., 4], game.eye_height)
