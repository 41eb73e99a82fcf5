"""The bot that plays a free seat."""

from typing import NamedTuple

import jax
import numpy as np

from wc_jax.api.actions import Action
from wc_jax.game import Game
from wc_jax.world import shots
from wc_jax.world.floor import Floor
from wc_jax.world.geometry import wrap_degrees
from wc_jax.world.players import PlayerState
from wc_jax.world.table import in_play

_FASTEST_TURN = 4.0  # Degrees in a video frame.
_BOT_FRAMES = 16  # A bot's habits are given for this many video frames.
_AIMED = 12.0  # It fires at a rival who is within so many degrees of its aim,
_FIRING = 0.5  # in this share of its blocks,
_SHAKE = 4.0  # and misjudges the turn by about so many degrees.
_GRACE = 2.5  # The seconds for which it holds its fire at one who has just respawned, always in the same place.
_ROAMING = 6.0  # About how far it walks to look for a rival, in body widths.
_LOOKOUTS = 12  # The places that it considers for that.
_GIVING_UP = 0.02  # The probability in each frame that it chooses another.

_is_clear = jax.jit(shots.is_clear, static_argnums=0)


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
    """A controller that keeps a player of another team in sight, a few steps away, and now and then circles it.

    With a combat rule it fires in bursts. It aims at where its rival last was, so one who moves can beat it. With a
    `floor`, it goes looking for a rival who is behind a wall.
    """

    def __init__(self, game: Game, slot: int, teams: np.ndarray, floor: Floor | None = None) -> None:
        self._game = game
        self._slot = slot
        self._enemies = teams != teams[slot]
        self._floor = floor
        self._rng = np.random.default_rng(slot)
        self._rival = slot
        self._spared = np.zeros(len(teams))  # The seconds for which it will not yet fire at each player.
        self._goal: np.ndarray | None = None  # Where it is going, while it sees nobody.

    def _sees(self, start: np.ndarray, end: np.ndarray) -> bool:
        return self._floor is None or bool(_is_clear(self._game, self._floor, start, end))

    def _lookout(self, here: np.ndarray, rivals: np.ndarray) -> np.ndarray:
        """Returns a place that it can walk to from `here`, if possible with a view of one of the `rivals` [n, 2]."""
        places = here + self._rng.normal(0, _ROAMING * self._game.body_width, (_LOOKOUTS, 2)).astype(np.float32)
        within_reach = [place for place in places if self._sees(here, place)] or [here]
        return next((at for at in within_reach if any(self._sees(at, rival) for rival in rivals)), within_reach[0])

    def _towards(self, own: PlayerState, goal: np.ndarray) -> tuple[float, float]:
        """Returns the degrees by which `goal` [2] is to the left, and its distance in body widths."""
        x, y = goal - own.position[:2]
        return float(wrap_degrees(np.degrees(np.arctan2(y, x)) - own.yaw)), np.hypot(x, y) / self._game.body_width

    def _search(self, own: PlayerState, rivals: np.ndarray, frames: int) -> BlockPlan:
        if self._goal is None or self._towards(own, self._goal)[1] < 1.5 or self._rng.random() < frames * _GIVING_UP:
            self._goal = self._lookout(np.asarray(own.position[:2]), rivals)
        bearing, _ = self._towards(own, self._goal)
        return BlockPlan({self._game.walk_buttons[0]: frames * (abs(bearing) < 40) // 2}, yaw=bearing)

    def _engage(self, own: PlayerState, rival: np.ndarray, frames: int) -> BlockPlan:
        rng = self._rng
        bearing, distance = self._towards(own, rival)
        forward, back, *sides = self._game.walk_buttons
        down = {}
        if abs(bearing) < 60:
            down[forward if distance > 4 else back] = min(int(1.5 * abs(distance - 4)), 6)
        if rng.random() < 0.4:
            down[str(rng.choice(sides))] = 4
        down = {name: int(count * frames / _BOT_FRAMES + rng.random()) for name, count in down.items()}
        is_target = self._enemies[self._rival] and self._spared[self._rival] <= 0
        if (rule := self._game.combat) and is_target and abs(bearing) < _AIMED:
            down[rule.button] = frames * (rng.random() < _FIRING)
            bearing += rng.normal(0, _SHAKE)
        return BlockPlan(down, yaw=bearing)

    def act(self, states: PlayerState, frames: int) -> BlockPlan:
        """Returns the plan for the next `frames` video frames, given everyone's last `states` [P]."""
        fastest = frames * _FASTEST_TURN
        self._spared = np.where(states.alive, self._spared - frames / self._game.fps, _GRACE)
        others = in_play(self._game, states, self._slot) & (np.arange(len(states.alive)) != self._slot)
        rivals = np.flatnonzero(others & self._enemies if (others & self._enemies).any() else others)
        places = np.asarray(states.position[:, :2])
        if seen := [rival for rival in rivals if self._sees(places[self._slot], places[rival])]:
            if self._rival not in seen or self._rng.random() < 0.15 * frames / _BOT_FRAMES:
                self._rival = self._rng.choice(seen)
            self._goal = None
            plan = self._engage(states[self._slot], places[self._rival], frames)
        elif self._floor:
            plan = self._search(states[self._slot], places[rivals], frames)
        else:
            plan = BlockPlan({}, yaw=fastest / 2)
        return plan._replace(yaw=float(np.clip(plan.yaw, -fastest, fastest)))
