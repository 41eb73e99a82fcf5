"""The bot that plays a free seat."""

from typing import NamedTuple

import numpy as np

from wc_jax.api.actions import Action
from wc_jax.game import Game
from wc_jax.world.geometry import wrap_degrees
from wc_jax.world.players import PlayerState
from wc_jax.world.table import in_play

_FASTEST_TURN = 4.0  # Degrees in a video frame.
_BOT_FRAMES = 16  # A bot's habits are given for this many video frames.


class BlockPlan(NamedTuple):
    """What a bot wants to do in the next block."""

    frames_down: dict[str, int]  # For how many of the block's first video frames each button is down.
    yaw: float = 0.0  # Degrees, spread over the block.
    pitch: float = 0.0

    def actions(self, game: Game, frames: int, *, max_yaw: float, max_pitch: float) -> list[Action]:
        """Returns an action for each of `frames`, which turns by at most `max_yaw` and `max_pitch` degrees."""
        yaw = np.clip(self.yaw / frames, -max_yaw, max_yaw)
        pitch = np.clip(self.pitch / frames, -max_pitch, max_pitch)
        return [
            Action([name for name in game.buttons if frame < self.frames_down.get(name, 0)], yaw=yaw, pitch=pitch)
            for frame in range(frames)
        ]


class Bot:
    """A controller that keeps some other player in sight, a few steps away, and now and then circles it."""

    def __init__(self, game: Game, slot: int) -> None:
        self._game = game
        self._slot = slot
        self._rng = np.random.default_rng(slot)
        self._rival = slot

    def act(self, states: PlayerState, frames: int) -> BlockPlan:
        """Returns the plan for the next `frames` video frames, given everyone's last `states` [P]."""
        game = self._game
        rng = self._rng
        part = frames / _BOT_FRAMES
        fastest = frames * _FASTEST_TURN
        rivals = in_play(game, states, self._slot) & (np.arange(len(states.alive)) != self._slot)
        if not rivals.any():
            return BlockPlan({}, yaw=fastest / 2)
        if not rivals[self._rival] or rng.random() < 0.15 * part:
            self._rival = rng.choice(np.flatnonzero(rivals))
        x, y, _ = states.position[self._rival] - states.position[self._slot]
        bearing = wrap_degrees(np.degrees(np.arctan2(y, x)) - states.yaw[self._slot])
        distance = np.hypot(x, y) / game.body_width
        forward, back, *sides = game.walk_buttons
        down = {}
        if abs(bearing) < 60:
            down[forward if distance > 4 else back] = min(int(1.5 * abs(distance - 4)), 6)
        if rng.random() < 0.4:
            down[str(rng.choice(sides))] = 4
        down = {name: int(count * part + rng.random()) for name, count in down.items()}
        return BlockPlan(down, yaw=float(np.clip(bearing, -fastest, fastest)))
