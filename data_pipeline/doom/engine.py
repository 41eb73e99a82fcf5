"""One ViZDoom engine for each player, joined in a match and stepped together."""

import contextlib
import dataclasses
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import vizdoom

from wc_jax.evaluation.detector import SUITS
from wc_jax.game import DOOM

SIZE = (120, 160)  # The height and the width of a frame.
_TICS = 2  # The engine's tics in one frame.
_COLOUR_SETS = {"green": 0, "red": 3}
_CLEARLY_COLOURED = 30  # Pixels.
_KEYS = {
    "forward": vizdoom.Button.MOVE_FORWARD,
    "back": vizdoom.Button.MOVE_BACKWARD,
    "move_left": vizdoom.Button.MOVE_LEFT,
    "move_right": vizdoom.Button.MOVE_RIGHT,
}
_POSE = ("POSITION_X", "POSITION_Y", "POSITION_Z", "ANGLE", "VELOCITY_X", "VELOCITY_Y")

Action = tuple[set[str], float]  # Keys held, and degrees to turn left.
NO_ACTION: Action = (set(), 0.0)


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """The screens and the states of all players at one tic of the engine."""

    screens: np.ndarray  # [P, height, width, 3]
    poses: np.ndarray  # [P, 4]: x, y, z, yaw
    velocities: np.ndarray  # [P, 2], in u per second
    pixels: np.ndarray  # [P, P]: how many of an observer's pixels show each player


def _configure(slot: int, wad: Path, port: int) -> vizdoom.DoomGame:
    """Returns one player's engine, not yet started. Slot 0 hosts the match, and the others join it."""
    engine = vizdoom.DoomGame()
    # Named explicitly, because the engine prefers a commercial doom2.wad if it finds one.
    engine.set_doom_game_path(str(Path(vizdoom.__file__).with_name("freedoom2.wad")))
    engine.set_doom_scenario_path(str(wad))
    engine.set_doom_config_path(str(wad.with_name(f"player{slot}.ini")))
    engine.set_window_visible(False)
    engine.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
    engine.set_screen_format(vizdoom.ScreenFormat.RGB24)
    engine.set_labels_buffer_enabled(True)
    for part in ("hud", "weapon", "crosshair", "decals", "particles", "messages", "screen_flashes"):
        getattr(engine, f"set_render_{part}")(False)
    engine.set_available_buttons([*_KEYS.values(), vizdoom.Button.TURN_LEFT_RIGHT_DELTA])
    engine.set_available_game_variables([getattr(vizdoom.GameVariable, name) for name in _POSE])
    # Cooperative, because in a deathmatch players kill each other on spawning. Without prediction, every engine has
    # exactly the same positions; without bobbing, the camera is a pinhole at a fixed height.
    role = f"-join 127.0.0.1:{port}" if slot else f"-host {DOOM.players} -port {port} -nomonsters"
    colours = _COLOUR_SETS[str(DOOM.teams[team_index(slot)].suit)]
    engine.add_game_args(f"{role} +cl_noprediction 1 +movebob 0 +viz_connect_timeout 30 +colorset {colours}")
    return engine


def team_index(slot: int) -> int:
    """Returns the index in `DOOM.teams` of a slot's team."""
    return slot * len(DOOM.teams) // DOOM.players


def _require_suit(slot: int, shown: np.ndarray) -> None:
    """Raises an error if a player's pixels [n, 3] have another team's colour, as in a few matches on the host."""
    counts = [np.count_nonzero(SUITS[str(team.suit)](*shown.T / 255)) for team in DOOM.teams]
    if not counts[team_index(slot)] and max(counts) > _CLEARLY_COLOURED:
        raise RuntimeError("an engine has given a player the wrong suit")


def _observe(engines: Sequence[vizdoom.DoomGame]) -> Snapshot:
    """Returns the current snapshot of all engines, and raises an error if they disagree on a player's position."""
    states = [engine.get_state() for engine in engines]
    variables = np.array([state.game_variables for state in states])
    pixels = np.zeros((len(states), len(states)), np.int32)
    for observer, state in enumerate(states):
        for label in state.labels or ():
            # Object ids differ between engines, so a label is matched to a player by its position.
            gaps = np.abs(variables[:, :2] - (label.object_position_x, label.object_position_y)).max(axis=1)
            if label.object_name == "DoomPlayer" and gaps.argmin() != observer:
                if gaps.min() > 0.01:
                    raise RuntimeError("the engines disagree on where a player is")
                shown = state.screen_buffer[state.labels_buffer == label.value]
                _require_suit(gaps.argmin(), shown)
                pixels[observer, gaps.argmin()] = len(shown)
    screens = np.stack([state.screen_buffer for state in states])
    return Snapshot(screens, variables[:, :4], variables[:, 4:] * DOOM.tick_rate * _TICS, pixels)


@contextlib.contextmanager
def running_match(wad: Path) -> Iterator[Callable[[Sequence[Action]], Snapshot]]:
    """Starts the engines, and yields a function that advances all of them by one frame.

    An engine that has joined applies its input a tic later than the host, and so must send it a tic sooner. The
    function is therefore given the actions of the frame after the one that it plays. The first frame has none.
    """
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    Path("_vizdoom").mkdir(exist_ok=True)  # Otherwise the engines race to make it, and all but one may fail.
    engines = [_configure(slot, wad, port) for slot in range(DOOM.players)]

    def launch(slot: int) -> None:
        time.sleep(0.2 * slot)  # Engines that start at the same instant race, and the loser hangs.
        engines[slot].init()

    playing: Sequence[Action] = [NO_ACTION] * DOOM.players

    def act(engine: vizdoom.DoomGame, action: Action) -> None:
        keys, turn = action
        engine.make_action([*(key in keys for key in _KEYS), -turn / _TICS])

    def step(upcoming: Sequence[Action]) -> Snapshot:
        nonlocal playing
        # An engine blocks until its peers have moved, hence the threads. Waiting for all after every tic keeps them
        # together. Otherwise the delay of their input would vary.
        for actions in [playing] * (_TICS - 1) + [[playing[0], *upcoming[1:]]]:
            list(threads.map(act, engines, actions))
        playing = upcoming
        return _observe(engines)

    with ThreadPoolExecutor(len(engines)) as threads:
        try:
            list(threads.map(launch, range(len(engines))))
            yield step
        finally:
            list(threads.map(vizdoom.DoomGame.close, engines))
