"""Everything that is known about a run of latent frames in one player's view, and helpers for such pytrees."""

from collections.abc import Iterable
from typing import Any, TypeVar

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from wc_jax.arrays import Array
from wc_jax.world.controls import Controls
from wc_jax.world.table import PlayerTable

Tree = TypeVar("Tree")


class Frames(flax.struct.PyTreeNode):
    """F latent frames of one player's view. Every array starts with F."""

    latents: Float[Array, "F H W C"]
    controls: Controls
    cameras: Float[Array, "F 4 4"]
    players: PlayerTable
    visible: Bool[Array, "F P"]  # Seen in any of the frame's video frames.


class PlayerInfo(flax.struct.PyTreeNode):
    """What stays fixed for a player through a round."""

    slot: Array  # The player's index along P.
    teams: Int[Array, " P"]  # Every player's team.
    map_id: Array


class Window(flax.struct.PyTreeNode):
    """The frames that a generator attends over, and whose view they are. A batch has B in front of every array."""

    info: PlayerInfo
    frames: Frames

    def without_history(self) -> "Window":
        """Returns the window as one that derives angles and deaths from its own rows alone."""
        return self.replace(frames=self.frames.replace(players=self.frames.players.replace(history=None)))


def take(tree: Tree, index: Any) -> Tree:
    """Indexes every array of `tree`."""
    return jax.tree.map(lambda x: x[index], tree)


def concatenate(*trees: Tree) -> Tree:
    """Joins `trees` along the first axis of every array."""
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *trees)


def stack(trees: Iterable[Tree], axis: int = 0) -> Tree:
    """Stacks `trees` along a new axis of every array, on the host."""
    return jax.tree.map(lambda *parts: np.stack(parts, axis), *trees)
