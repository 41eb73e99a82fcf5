"""Who controls a seat: a person at a keyboard, or a bot. Either gives the actions of a block at a time."""

import threading
from typing import NamedTuple

import numpy as np

from wc_jax.api.actions import Action
from wc_jax.game import Game
from wc_jax.geometry import wrap_degrees
from wc_jax.world.players import PlayerState
from wc_jax.world.table import in_play

_TURN_KEYS = {"turn_left": 1, "turn_right": -1}
_KEY_TURN = 4.0  # Degrees in a video frame.
_TAP_FRAMES = 4  # Video frames for which a key is held if it is already up again when the block begins.
_BOT_FRAMES = 16  # A bot's habits are given for this many video frames.
_USUAL_KEYS = {
    "jump": "Space",
    "duck": "KeyC",
    "speed": "ShiftLeft",
    "reload": "KeyR",
    "attack": "Mouse0",
    "attack2": "Mouse2",
}


def key_map(game: Game) -> dict[str, str]:
    """Maps a browser's key codes to the game's buttons. Buttons without a usual key get the digits."""
    forward, back, left, right = game.walk_buttons
    keys = {"KeyW": forward, "KeyS": back, "KeyA": left, "KeyD": right, "ArrowUp": forward, "ArrowDown": back}
    keys |= {"ArrowLeft": "turn_left", "ArrowRight": "turn_right"}
    keys |= {code: name for name, code in _USUAL_KEYS.items() if name in game.buttons}
    rest = [name for name in game.buttons if name not in keys.values()]
    return keys | {f"Digit{digit}": name for digit, name in zip(range(1, 10), rest, strict=False)}


class BlockPlan(NamedTuple):
    """What a controller wants to do in the next block."""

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


class KeyboardInput:
    """A person's input since the last block began. Keys that are down then are held for the whole block."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._turn = np.zeros(2)
        self._held: set[str] = set()
        self._pressed: set[str] = set()
        self._stamp: float | None = None

    def update(self, held: set[str], turn: tuple[float, float], stamp: float) -> None:
        """Notes the keys that are `held`, and the mouse's `turn` in degrees of pitch and yaw, at the page's time."""
        with self._lock:
            if self._stamp is None and (held - self._held or any(turn)):
                self._stamp = stamp
            self._pressed |= held - self._held
            self._held = held
            self._turn += turn

    def take(self, frames: int) -> tuple[BlockPlan, float | None]:
        """Returns the plan for the next `frames`, and the page's time of the first new input, to measure the delay."""
        with self._lock:
            down = dict.fromkeys(self._pressed, min(_TAP_FRAMES, frames)) | dict.fromkeys(self._held, frames)
            pitch, yaw = self._turn
            stamp = self._stamp
            self._stamp = None
            self._pressed = set()
            self._turn = np.zeros(2)
        yaw += _KEY_TURN * sum(sign * down.get(name, 0) for name, sign in _TURN_KEYS.items())
        return BlockPlan(down, yaw, pitch), stamp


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
        fastest = frames * _KEY_TURN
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
        return BlockPlan(down, yaw=np.clip(bearing, -fastest, fastest))
