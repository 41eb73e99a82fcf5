"""Rewards and ends. They depend on the players' states alone, so one function serves a model and the real game."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from wc_jax.arrays import Array
from wc_jax.errors import InputError
from wc_jax.game import Game
from wc_jax.world import geometry

_AIM_DEGREES = 20.0  # The error at which the reward for aiming has fallen to 1 / e.


class Situation(NamedTuple):
    """How N players stand between two steps."""

    poses: Float[Array, "N 5"]  # x, y, z, yaw and pitch.
    health: Float[Array, " N"]  # From 0 to 1. Without a combat rule it is always 1.
    teams: Int[Array, " N"]

    @classmethod
    def of(cls, game: Game, poses: Array, health: Array | None, teams: Array) -> "Situation":
        """Takes `health` in the game's own points, or None if nobody can have been hurt."""
        if health is None or game.combat is None:
            return cls(poses, jnp.ones(len(poses)), teams)
        return cls(poses, health / game.combat.health, teams)

    @property
    def enemies(self) -> Bool[Array, "N N"]:
        """Which players are each player's enemies."""
        return self.teams[:, None] != self.teams


Task = Callable[[Situation, Situation], tuple[Float[Array, " N"], Array | bool]]
"""Takes the situations before and after a step. Returns each player's reward, and whether the episode has ended."""

TaskName = Literal["aim", "deathmatch"]


@jax.jit
def aim(before: Situation, after: Situation) -> tuple[jax.Array, bool]:
    """Rewards a player with up to 1 for looking straight at an enemy. Only the limit of steps ends an episode."""
    feet = after.poses[:, :3]
    forward = geometry.camera(feet, after.poses[:, 3], after.poses[:, 4], eye_height=0)[:, None, :3, 2]
    towards = feet - feet[:, None]
    error = jnp.arctan2(jnp.linalg.norm(jnp.cross(forward, towards), axis=-1), (forward * towards).sum(-1))
    return (after.enemies * jnp.exp(-jnp.square(jnp.degrees(error) / _AIM_DEGREES))).max(1), False


@jax.jit
def deathmatch(before: Situation, after: Situation) -> tuple[jax.Array, jax.Array]:
    """Rewards a player with the health that its enemies lose, less its own team's. The first death ends it."""
    lost = jax.nn.relu(before.health - after.health)
    return jnp.where(after.enemies, lost, -lost).sum(1), (after.health <= 0).any()


def _no_reward(before: Situation, after: Situation) -> tuple[jax.Array, bool]:
    return jnp.zeros(len(after.poses)), False


def find(task: TaskName | Task | None, game: Game) -> Task:
    """Returns the task of that name, or `task` itself. Without one, there is neither a reward nor an end."""
    if callable(task):
        return task
    if task == "deathmatch" and not game.combat:
        raise InputError(f"task: {game.name} has no combat rule, which a deathmatch needs; see docs/combat.md")
    named: dict[str | None, Task] = {None: _no_reward, "aim": aim, "deathmatch": deathmatch}
    if task not in named:
        raise InputError(f"task: is {task!r:.60}; choose 'aim' or 'deathmatch', or pass a function")
    return named[task]
