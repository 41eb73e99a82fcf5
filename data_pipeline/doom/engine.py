"""One ViZDoom engine for each player, joined in a match and stepped together."""

import contextlib
import dataclasses
import itertools
import socket
import time
from collections.abc import Callable, Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import numpy as np
import vizdoom

from data_pipeline.doom import arena, combat, wads
from data_pipeline.doom.settings import Settings
from wc_jax.evaluation.detector import SUITS
from wc_jax.game import DOOM

# Named explicitly, because the engine prefers a commercial doom2.wad if it finds one.
FREEDOOM = Path(vizdoom.__file__).with_name("freedoom2.wad")

WARM_UP = 40
"""The frames at the start of a match in which the spawn fog clears."""

_TICS = 2  # The engine's tics in one frame.
_HEAD_START = 0.25  # The most seconds by which the host plays a tic before the others.
_COLOUR_SETS = {"green": 0, "red": 3}
_CLEARLY_COLOURED = 1 / 640  # Of a frame.
_KEYS = {
    "forward": vizdoom.Button.MOVE_FORWARD,
    "back": vizdoom.Button.MOVE_BACKWARD,
    "move_left": vizdoom.Button.MOVE_LEFT,
    "move_right": vizdoom.Button.MOVE_RIGHT,
    "attack": vizdoom.Button.ATTACK,
}
_POSE = ("POSITION_X", "POSITION_Y", "POSITION_Z", "ANGLE", "VELOCITY_X", "VELOCITY_Y")
_COMBAT = ("HEALTH", "SELECTED_WEAPON_AMMO", "DAMAGECOUNT")


class Action(NamedTuple):
    """What a player does in one frame."""

    keys: Set[str] = frozenset()
    turn: float = 0.0  # Degrees to the left.
    respawn: np.ndarray | None = None  # The x and y at which the player comes back, with all its health.


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """The screens and the states of all players at one tic of the engine."""

    screens: np.ndarray  # [P, height, width, 3]
    poses: np.ndarray  # [P, 4]: x, y, z, yaw
    velocities: np.ndarray  # [P, 2], in u per second
    pixels: np.ndarray  # [P, P]: how many of an observer's pixels show each living player
    health: np.ndarray  # [P]: 0 for the dead
    ammunition: np.ndarray  # [P]
    damage_dealt: np.ndarray  # [P], since the start

    @property
    def alive(self) -> np.ndarray:
        """Which players are alive, [P]."""
        return self.health > 0


Step = Callable[[Sequence[Action], Sequence[Action]], Snapshot]
"""Plays a frame, given every player's action in it and in the next."""


def _configure(settings: Settings, slot: int, wad: Path, port: int) -> vizdoom.DoomGame:
    """Returns one player's engine, not yet started. Slot 0 hosts the match, and the others join it."""
    engine = vizdoom.DoomGame()
    engine.set_doom_game_path(str(FREEDOOM))
    engine.set_doom_scenario_path(str(wad))
    engine.set_doom_config_path(str(wad.with_name(f"player{slot}.ini")))
    engine.set_window_visible(False)
    engine.set_screen_resolution(getattr(vizdoom.ScreenResolution, f"RES_{settings.size[1]}X{settings.size[0]}"))
    engine.set_screen_format(vizdoom.ScreenFormat.RGB24)
    engine.set_labels_buffer_enabled(True)
    for part in ("hud", "crosshair", "decals", "particles", "messages", "screen_flashes"):
        getattr(engine, f"set_render_{part}")(False)
    engine.set_render_weapon(settings.deathmatch)
    engine.set_available_buttons([*_KEYS.values(), vizdoom.Button.TURN_LEFT_RIGHT_DELTA])
    engine.set_available_game_variables([getattr(vizdoom.GameVariable, name) for name in _POSE + _COMBAT])
    # Cooperative, because the engine's own deathmatch kills players on spawning. Without prediction, every engine has
    # exactly the same positions; without bobbing, the camera is a pinhole at a fixed height.
    role = f"-join 127.0.0.1:{port}" if slot else f"-host {settings.players} -port {port} -nomonsters"
    team = DOOM.teams[settings.teams[slot]]
    colours = _COLOUR_SETS[str(team.suit)]
    engine.add_game_args(f"{role} +cl_noprediction 1 +movebob 0 +viz_connect_timeout 30 +colorset {colours}")
    engine.add_game_args("+sv_cheats 1")  # A respawn is three of them.
    if settings.deathmatch:  # To the engine, all players are one team.
        engine.add_game_args(f"+playerclass {combat.player_class(team)} +teamdamage 1")
        engine.add_game_args("+sb_cooperative_enable 0")  # Otherwise the dead see a table of scores.
    return engine


def _require_suit(team: int, shown: np.ndarray, least: float) -> None:
    """Raises an error if a player's pixels [n, 3] have another team's colour, as in a few matches on the host."""
    counts = [np.count_nonzero(SUITS[str(other.suit)](*shown.T / 255)) for other in DOOM.teams]
    if not counts[team] and max(counts) > least:
        raise RuntimeError("an engine has given a player the wrong suit")


def _observe(settings: Settings, engines: Sequence[vizdoom.DoomGame]) -> Snapshot:
    """Returns the current snapshot of all engines, and raises an error if they disagree on a player's position."""
    states = [engine.get_state() for engine in engines]
    variables = np.array([state.game_variables for state in states])
    health, ammunition, damage_dealt = variables[:, len(_POSE) :].T.astype(int)
    pixels = np.zeros((len(states), len(states)), np.int32)
    for observer, state in enumerate(states):
        for label in state.labels or ():
            # Object ids differ between engines, so a label is matched to a player by its position.
            gaps = np.abs(variables[:, :2] - (label.object_position_x, label.object_position_y)).max(axis=1)
            slot = gaps.argmin()
            if label.object_name.endswith("Player") and slot != observer:
                if gaps[slot] > 0.01:
                    raise RuntimeError("the engines disagree on where a player is")
                if health[slot] > 0:
                    shown = state.screen_buffer[state.labels_buffer == label.value]
                    _require_suit(settings.teams[slot], shown, _CLEARLY_COLOURED * np.prod(settings.size))
                    pixels[observer, slot] = len(shown)
    screens = np.stack([state.screen_buffer for state in states])
    velocities = variables[:, 4:6] * DOOM.tick_rate * _TICS
    return Snapshot(screens, variables[:, :4], velocities, pixels, health.clip(0), ammunition, damage_dealt)


def _act(engine: vizdoom.DoomGame, action: Action, tic: int) -> None:
    """Gives an engine its input for one tic of a frame. A shot comes in the last tic, so that its flash is drawn."""
    if action.respawn is not None and tic == 0:
        engine.send_game_command(f"resurrect; give health; warp {action.respawn[0]:.0f} {action.respawn[1]:.0f}")
    keys = action.keys if tic == _TICS - 1 else action.keys - {"attack"}
    engine.make_action([*(key in keys for key in _KEYS), -action.turn / _TICS])


def write_wad(settings: Settings, layout: arena.Layout, paints: dict[str, str], rng: np.random.Generator) -> Path:
    """Writes a match's map, with random starts, into the working directory, and returns its path."""
    starts = arena.sample_starts(rng, layout, settings.players)
    lumps = arena.lumps(layout, starts, paints, retextured=settings.retextured)
    wad = Path("arena.wad").resolve()
    wad.write_bytes(wads.pack(lumps | (combat.lumps(FREEDOOM) if settings.deathmatch else {})))
    return wad


@contextlib.contextmanager
def running_match(settings: Settings, wad: Path) -> Iterator[Step]:
    """Starts the engines, and yields a function that advances all of them by one frame.

    An engine that has joined applies its input a tic later than the host, and so must send it a tic sooner. The
    function therefore needs the actions of the frame after the one that it plays. The first frame has none.
    """
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    Path("_vizdoom").mkdir(exist_ok=True)  # Otherwise the engines race to make it, and all but one may fail.
    engines = [_configure(settings, slot, wad, port) for slot in range(settings.players)]

    def launch(slot: int) -> None:
        time.sleep(0.2 * slot)  # Engines that start at the same instant race, and the loser hangs.
        engines[slot].init()

    def step(playing: Sequence[Action], upcoming: Sequence[Action]) -> Snapshot:
        # An engine blocks until its peers have moved, hence the threads. Waiting for all after every tic keeps them
        # together. Otherwise the delay of their input would vary. The host goes first, since an engine that gets ahead
        # of it four times in a row drops a tic of input.
        for tic in range(_TICS):
            later = (tic + 1) % _TICS
            host = threads.submit(_act, engines[0], playing[0], tic)
            wait([host], _HEAD_START)
            list(threads.map(_act, engines[1:], (playing if later else upcoming)[1:], itertools.repeat(later)))
            host.result()
        return _observe(settings, engines)

    with ThreadPoolExecutor(len(engines)) as threads:
        try:
            list(threads.map(launch, range(len(engines))))
            yield step
        finally:
            list(threads.map(vizdoom.DoomGame.close, engines))
