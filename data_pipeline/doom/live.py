"""A match that takes its players' actions from another process. `env` runs this module as a process of its own."""

import contextlib
import json
import signal
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection

import numpy as np

from data_pipeline.doom import arena, engine
from data_pipeline.doom.engine import Action, Snapshot
from data_pipeline.doom.process import PATIENCE
from data_pipeline.doom.settings import Settings
from wc_jax.system.files import parse
from wc_jax.world.geometry import wrap_degrees

_APART = 64.0  # The engine kills a player on whom another is put down.
_RING = 70.0  # A radius.


def _place(step: engine.Step, poses: np.ndarray, rng: np.random.Generator) -> Snapshot:
    """Brings all players to life and to rest at `poses`, which begin with x, y, z and yaw.

    They go by way of places where nobody stands.
    """
    idle = [Action()] * len(poses)

    def play(actions: Sequence[Action]) -> Snapshot:
        step(idle, actions)
        return step(actions, idle)

    now = play(idle)
    while now.velocities.any():
        now = step(idle, idle)
    taken = [*now.poses[:, :2], *poses[:, :2]]
    for _ in poses:
        taken.append(arena.lonely_point(rng, arena.USUAL, taken, _APART))
    now = play([Action(respawn=point) for point in taken[-len(poses) :]])
    turns = wrap_degrees(poses[:, 3] - now.poses[:, 3])
    return play([Action(turn=turn, respawn=pose[:2]) for pose, turn in zip(poses, turns, strict=True)])


def _in_a_ring(players: int) -> np.ndarray:
    """Returns poses around the open middle of the arena, from which all see each other."""
    angles = 2 * np.pi * np.arange(players) / players
    return np.column_stack([_RING * np.cos(angles), _RING * np.sin(angles), 0 * angles, np.degrees(angles) + 180])


def _play(step: engine.Step, frames: list[list[dict]]) -> list[Snapshot]:
    """Plays some frames. The next are not known yet, so all but the host hold their last keys a tic longer."""
    actions = [[Action(**action) for action in frame] for frame in frames]
    return list(map(step, actions, actions[1:] + actions[-1:]))


def serve(connection: Connection, settings: Settings) -> None:
    """Answers each request with the screens, the poses and the health in its frames, until the connection closes.

    A request is either poses to start from, or each player's action in each frame.
    """
    rng = np.random.default_rng(settings.seed)
    wad = engine.write_wad(settings, arena.USUAL, arena.sample_paints(rng), rng)
    signal.alarm(PATIENCE)
    with engine.running_match(settings, wad) as step, contextlib.suppress(EOFError):
        _play(step, [[{}] * settings.players] * engine.WARM_UP)
        _place(step, _in_a_ring(settings.players), rng)  # An engine that draws a wrong suit fails now, and not later.
        while True:
            signal.alarm(0)
            request = connection.recv()
            signal.alarm(PATIENCE)
            played = [_place(step, request, rng)] if isinstance(request, np.ndarray) else _play(step, request)
            connection.send([(now.screens, now.poses, now.health) for now in played])


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), parse(json.loads(sys.argv[2]), Settings, "the match's settings"))
