"""Who controls a seat: a person's hands, or a script. Either gives keys and turns for a block at a time."""

import dataclasses
import functools
import threading
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from data_pipeline import controls
from data_pipeline.ticks import Ticks
from wc_jax.client.block import Inputs
from wc_jax.client.replay import Replay
from wc_jax.client.session import Feed
from wc_jax.game import BLOCK, VIDEO_PER_LATENT, Game
from wc_jax.geometry import wrap_degrees
from wc_jax.net.guesses import absent, in_play
from wc_jax.world import table
from wc_jax.world.frames import Controls, take

FRAMES = BLOCK * VIDEO_PER_LATENT
TURNS = {"turn_left": 1, "turn_right": -1}
_KEY_TURN, _TAP_FRAMES = 4.0, 4  # Degrees in a frame; and for how long a key that is already up again counts.
_USUAL_KEYS = {
    "jump": "Space",
    "duck": "KeyC",
    "speed": "ShiftLeft",
    "reload": "KeyR",
    "attack": "Mouse0",
    "attack2": "Mouse2",
}


def key_map(game: Game) -> dict[str, str]:
    """From a browser's key codes to the game's buttons. Those without a usual key get the digits."""
    forward, back, left, right = game.walk_buttons
    keys = {"KeyW": forward, "KeyS": back, "KeyA": left, "KeyD": right, "ArrowUp": forward, "ArrowDown": back}
    keys |= {"ArrowLeft": "turn_left", "ArrowRight": "turn_right"}
    keys |= {code: name for name, code in _USUAL_KEYS.items() if name in game.buttons}
    rest = [name for name in game.buttons if name not in keys.values()]
    return keys | {f"Digit{digit}": name for digit, name in zip(range(1, 10), rest, strict=False)}


class Intent(NamedTuple):
    frames_down: dict[str, int]  # For how many of the block's first frames each button is down.
    turn: np.ndarray  # Degrees of pitch and yaw, spread over the block.


class Hands:
    """A person's input since the last block began. Keys that are down then are held for the whole block."""

    def __init__(self) -> None:
        self._lock, self._turn = threading.Lock(), np.zeros(2)
        self._held: set[str] = set()
        self._pressed: set[str] = set()
        self._stamp: float | None = None

    def update(self, held: set[str], turn: tuple[float, float], stamp: float) -> None:
        with self._lock:
            if self._stamp is None and (held - self._held or any(turn)):
                self._stamp = stamp
            self._held, self._pressed, self._turn = held, self._pressed | (held - self._held), self._turn + turn

    def take(self) -> tuple[Intent, float | None]:
        """Also returns the page's time of the first new input, by which it measures the delay."""
        with self._lock:
            down = dict.fromkeys(self._pressed, _TAP_FRAMES) | dict.fromkeys(self._held, FRAMES)
            turn = self._turn + np.array([0, _KEY_TURN * sum(sign * down.get(name, 0) for name, sign in TURNS.items())])
            stamp, self._stamp, self._pressed, self._turn = self._stamp, None, set(), np.zeros(2)
        return Intent(down, turn), stamp


class Script:
    """Keeps some other player in sight, a few steps away, and now and then circles it."""

    def __init__(self, game: Game, slot: int) -> None:
        self._game, self._slot, self._rng, self._rival = game, slot, np.random.default_rng(slot), slot

    def act(self, states: np.ndarray) -> Intent:
        """Given everyone's last states [P, 6]."""
        game, rng, own = self._game, self._rng, states[self._slot]
        near = in_play(game, states, self._slot) & (np.arange(len(states)) != self._slot)
        if not near.any():
            return Intent({}, np.array([0, FRAMES * _KEY_TURN / 2]))
        if not near[self._rival] or rng.random() < 0.15:
            self._rival = rng.choice(np.flatnonzero(near))
        x, y = states[self._rival, :2] - own[:2]
        bearing, bodies = wrap_degrees(np.degrees(np.arctan2(y, x)) - own[3]), np.hypot(x, y) / game.body_width
        forward, back, *sides = game.walk_buttons
        down = {forward if bodies > 4 else back: min(int(1.5 * abs(bodies - 4)), 6)} if abs(bearing) < 60 else {}
        down |= {str(rng.choice(sides)): 4} if rng.random() < 0.4 else {}
        return Intent(down, np.array([0, np.clip(bearing, -FRAMES * _KEY_TURN, FRAMES * _KEY_TURN)]))


@dataclasses.dataclass(frozen=True)
class Cockpit:
    """Turns intents into a client's feed, through the code that reads recorded ticks. The weapon stays frame 0's."""

    game: Game
    source: Replay  # Of one client.

    @functools.cached_property
    def fastest(self) -> np.ndarray:
        """The recording's fastest turn in a frame. A model has not learnt to look up or down where nobody does."""
        return np.abs(self.source.players.turns).max((0, 1, 2))

    def feed(self, intent: Intent) -> Feed:
        game = self.game
        first = take(self.source.inputs.controls, (0, 0))
        offsets = np.arange(1 + FRAMES * self.game.substeps)
        states = self.source.players.states[0, self.source.seats.slot[0]]
        turn = np.clip(intent.turn / FRAMES, -self.fastest, self.fastest) / game.substeps
        held = {name: offsets <= game.substeps * intent.frames_down.get(name, -1) for name in game.buttons}
        poses, turns, weapons = (np.stack([row] * len(offsets)) for row in (states, turn, first.weapon[0]))
        ticks = Ticks(Path(), 0, 0, offsets, poses, turns.astype(np.float32), weapons, offsets >= 0, held)
        own = controls.player_frames(ticks, game, 0, 1 + FRAMES)
        column = table.fold(*(x[:, None] for x in (own.states, own.substeps, own.substep_valid, own.weapons)))
        buttons, codes, weapon = map(table.by_latent_frame, (own.buttons, own.turns, own.weapons))
        signals, tans = (np.stack([row] * (1 + BLOCK)) for row in (first.signals, first.tans))
        given = Controls(buttons, codes, weapon, signals, tans, controls.state_controls(ticks, game, 0, 1 + BLOCK))
        inputs = Inputs(take(given, slice(1, None)), np.zeros((BLOCK, game.players), bool))
        inputs, column = jax.tree.map(lambda x: x[None], (inputs, take(column, np.s_[1:, 0])))
        return Feed(inputs, column, absent(game, take(self.source.players, slice(BLOCK))))
