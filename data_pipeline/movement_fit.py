"""Fitting a game's movement rule to its tick tables, so that clients can extrapolate their paths."""

import dataclasses
from collections.abc import Iterable

import numpy as np
from scipy.optimize import least_squares

from wc_jax.data.ticks import Ticks
from wc_jax.game import Game
from wc_jax.game.movement import Thrust

_MAX_FRICTION = 0.99


@dataclasses.dataclass(frozen=True)
class MovementFit:
    """A fitted rule, and the median distances in u by which it and standing still miss after a second."""

    rule: Thrust
    error: float
    standing_error: float


def _steps(game: Game, ticks: Ticks) -> np.ndarray:
    """Returns each tick's move, and the directions in which its keys push forward and sideways, as x + iy [rows, 3]."""
    forward, back, left, right = ticks.buttons(game.walk_buttons)[1:].T
    ahead = np.exp(1j * np.radians(ticks.states.yaw[1:]))
    move = np.diff(ticks.states.position[:, :2], axis=0) @ (1, 1j)
    lived = ticks.states.alive[:-1] & ticks.states.alive[1:]  # A respawn is no move.
    return np.stack([move, (forward - back) * ahead, (right - left) * ahead / 1j], -1)[lived]


def fit_movement(game: Game, tables: Iterable[Ticks]) -> MovementFit | None:
    """Returns the rule of thrust and friction that best explains `tables`, or None if nobody walks in them."""
    span = max(round(game.tick_rate), 2)
    runs = [steps[: len(steps) // span * span].reshape(-1, span, 3) for steps in (_steps(game, t) for t in tables)]
    seconds = np.concatenate([np.zeros((0, span, 3)), *runs])
    moves, ahead, across = np.moveaxis(seconds, -1, 0)
    if not (moves.any() and ahead.any()):
        return None

    # Keys of the tick before count too, as an engine may apply input late or in several steps. The loss is robust,
    # because collisions follow no such rule.
    causes = np.stack([moves[:, :-1], ahead[:, 1:], ahead[:, :-1], across[:, 1:], across[:, :-1]], -1).reshape(-1, 5)
    usual = np.median(np.abs(moves[moves != 0]))
    friction, *pushes = least_squares(
        lambda values: (causes @ values - moves[:, 1:].ravel()).view(float),
        (0.5, *[usual / 4] * 4),
        bounds=(0, (_MAX_FRICTION, *[np.inf] * 4)),
        loss="cauchy",
        f_scale=usual / 20,
    ).x.tolist()
    rule = Thrust(round(sum(pushes[:2]), 5), round(sum(pushes[2:]), 5), round(friction, 5), steps_per_tick=1)
    move = moves[:, 0]
    missed = np.zeros(len(moves), complex)
    for tick in range(1, span):
        move = rule.friction * move + rule.forward * ahead[:, tick] + rule.sideways * across[:, tick]
        missed += move - moves[:, tick]
    return MovementFit(rule, float(np.median(np.abs(missed))), float(np.median(np.abs(moves[:, 1:].sum(1)))))
