"""A person's input, and the controls that are cut from it for the block on screen."""

import math
import secrets
import threading
import time
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from wc_jax.api.actions import Action
from wc_jax.game import Game

_SILENCE = 1.0  # Seconds without word from the page, after which its keys count as released.
_WORTH_A_REFRESH = 1.0  # Degrees.
_JITTER = 0.05  # Seconds by which the page's account of a steady turn may be off.
_USUAL_KEYS = {
    "jump": "Space",
    "duck": "KeyC",
    "speed": "ShiftLeft",
    "reload": "KeyR",
    "attack": "Mouse0",
    "attack2": "Mouse2",
}
_FIRE_KEYS = "Mouse0", "Space", "KeyF"


def key_map(game: Game) -> dict[str, str]:
    """Maps a browser's key codes to the game's buttons. Buttons without a usual key get the digits."""
    forward, back, left, right = game.walk_buttons
    keys = {"KeyW": forward, "KeyS": back, "KeyA": left, "KeyD": right, "ArrowUp": forward, "ArrowDown": back}
    keys |= {code: name for name, code in _USUAL_KEYS.items() if name in game.buttons}
    if game.combat:
        keys |= {code: game.combat.button for code in _FIRE_KEYS if code not in keys}
    rest = [name for name in game.buttons if name not in keys.values()]
    return keys | {f"Digit{digit}": name for digit, name in zip(range(1, 10), rest, strict=False)}


class Cut(NamedTuple):
    """The controls of a block's video frames."""

    buttons: list[frozenset[str]]
    turns: np.ndarray  # [T, 2]: degrees of pitch and yaw

    @property
    def actions(self) -> list[Action]:
        """An action for each video frame."""
        return [Action(sorted(down), pitch=pitch, yaw=yaw) for down, (pitch, yaw) in zip(*self, strict=True)]


class Hands:
    """What a person holds and how far it has turned, as its page last said.

    The page counts all its turning since it took the seat, and shows the newest frame turned by what that still lacks.
    So the controls need only catch up with that total.
    """

    def __init__(self, frames: int, fps: float, limits: tuple[float, float]) -> None:
        """Prepares for blocks of that many video `frames`, each of which turns by at most `limits` in pitch and yaw."""
        self.name = secrets.token_hex(4)  # By which a page knows the frames that count its own total.
        self.changed = threading.Event()
        self._fps = fps
        self._limits = np.array(limits)
        self._lock = threading.Lock()
        self._held: frozenset[str] = frozenset()
        self._pressed: set[str] = set()  # Since the last cut.
        self._taps: dict[int, frozenset[str]] = {}  # By video frame of the open block.
        self._total = np.zeros(2)
        self._rate = np.zeros(2)
        self._heard = time.monotonic()
        self._stamp: float | None = None
        self._before = np.zeros(2)  # The turn of all blocks before the open one.
        self._cut = Cut([frozenset()] * frames, np.zeros((frames, 2)))

    def update(
        self, held: Collection[str], total: tuple[float, float], rate: tuple[float, float], stamp: float
    ) -> None:
        """Notes the buttons that are `held`, the `total` turn, and the degrees a second at which keys add to that.

        `stamp` is the page's own time, by which it measures the delay.
        """
        with self._lock:
            if self._stamp is None and set(held) - self._held:
                self._stamp = stamp
            self._pressed |= set(held) - self._held
            self._held = frozenset(held)
            self._total = np.array(total)
            self._rate = np.array(rate)
            self._heard = time.monotonic()
        self.changed.set()

    @property
    def totals(self) -> np.ndarray:
        """How much of the total turn each video frame of the open block has, [T, 2]."""
        return self._before + self._cut.turns.cumsum(0)

    def _from(self, first: int, shown_at: float) -> Cut:
        """Returns the open block's controls with the present input from frame `first` on, which is `shown_at` then.

        A steady turn goes on through the block. What else is lacking comes as early as it can, in two frames or more,
        because the released model does not turn at all when a small turn is spread over its whole block.
        """
        is_silent = time.monotonic() - self._heard > _SILENCE
        held = frozenset() if is_silent else self._held
        rate = self._rate * (not is_silent)
        left = len(self._cut.turns) - first
        reached = self._before + self._cut.turns[:first].sum(0)
        lacking = (self._total + rate * (shown_at - 1 / self._fps - self._heard) - reached) * (self._limits > 0)
        needed = (np.abs(lacking) / np.maximum(self._limits, 1e-6)).max()
        count = min(left, max(2, math.ceil(needed)))
        turns = np.tile(rate / self._fps, (left, 1))
        turns[:count] += lacking / max(count, needed)
        buttons = [held | self._pressed | self._taps.get(first, frozenset()), *[held] * (left - 1)]
        turns = np.concatenate([self._cut.turns[:first], turns.clip(-self._limits, self._limits)])
        return Cut(self._cut.buttons[:first] + buttons, turns)

    def _accept(self, cut: Cut, first: int) -> tuple[list[Action], float | None]:
        stamp = self._stamp
        self._taps[first] = self._taps.get(first, frozenset()) | self._pressed
        self._cut = cut
        self._pressed = set()
        self._stamp = None
        return cut.actions, stamp

    def next_block(self, shown_at: float) -> tuple[list[Action], float | None]:
        """Opens a block whose first frame is `shown_at` then. Returns its actions, and the stamp of any new key."""
        with self._lock:
            self._before = self.totals[-1]
            self._taps = {}
            return self._accept(self._from(0, shown_at), 0)

    def revision(self, first: int, shown_at: float) -> tuple[list[Action], float | None] | None:
        """Returns the same for the open block, changed from frame `first` on, or None if that would change little."""
        with self._lock:
            cut = self._from(first, shown_at)
            gap = np.abs((cut.turns - self._cut.turns).sum(0))
            if cut.buttons == self._cut.buttons and (gap < _WORTH_A_REFRESH + _JITTER * np.abs(self._rate)).all():
                return None
            return self._accept(cut, first)
