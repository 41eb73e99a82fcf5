"""The real game as a PettingZoo environment, with the observations, actions and tasks of a model's."""

import contextlib
import json
import multiprocessing
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from data_pipeline.doom import arena, isolation, process
from data_pipeline.doom.settings import Settings
from wc_jax.api.actions import BlockAction, by_video_frame
from wc_jax.api.starts import Start
from wc_jax.env.parallel import BlockEnv
from wc_jax.env.tasks import Task, TaskName
from wc_jax.errors import InputError
from wc_jax.world.geometry import wrap_degrees

_BLOCK = 4  # Video frames, as in the small models.
_ATTEMPTS = 6


class Seen(NamedTuple):
    """A block of the real game. The fields are those of a `Step`."""

    frames: np.ndarray
    poses: np.ndarray
    health: np.ndarray


class Match:
    """The engines of a match, which plays one episode after another. Its players join the teams in turn."""

    latest: Seen

    def __init__(self, settings: Settings, *, private: bool) -> None:
        self.blocks = 0
        self.teams = np.resize([team.id for team in settings.game.teams], settings.players)
        self._game = settings.game
        self._players = np.argsort(self.teams, stable=True)  # In the engine's order, which is by team.
        self._connection, theirs = multiprocessing.Pipe()
        arguments = str(theirs.fileno()), json.dumps(settings.record())
        self._exits = contextlib.ExitStack()
        with theirs:
            running = process.running("data_pipeline.doom.live", arguments, private=private, files=[theirs.fileno()])
            self._process = self._exits.enter_context(running)
        self.close = weakref.finalize(self, self._exits.close)

    def _ask(self, request: object) -> Seen:
        try:
            self._connection.send(request)
            answer = self._connection.recv()
        except (EOFError, OSError):
            self._process.wait()
            self.close()
            raise process.MatchError("it has been closed") from None
        slots = np.argsort(self._players)
        frames, poses, health = (np.stack(rows, 1)[slots] for rows in zip(*answer, strict=True))
        poses[..., 3] = wrap_degrees(poses[..., 3])
        self.latest = Seen(frames, np.pad(poses, ((0, 0), (0, 0), (0, 1))).astype(np.float32), health[:, -1])
        return self.latest

    def place(self, poses: np.ndarray) -> None:
        """Begins an episode at `poses` [N, 5]."""
        self._ask(poses[self._players])
        self.blocks = 0

    def step(self, actions: Sequence[BlockAction]) -> Seen:
        """Plays a block."""
        by_player = [by_video_frame(self._game, actions[player], _BLOCK) for player in self._players]
        frames = zip(*by_player, strict=True)
        seen = self._ask([[{"keys": set(x.buttons), "turn": float(x.yaw)} for x in frame] for frame in frames])
        self.blocks += 1
        return seen


class DoomEnv(BlockEnv):
    """An environment whose world is ViZDoom, in the arena that the small models have learnt."""

    session: Match | None

    def __init__(
        self,
        players: int = 2,
        *,
        deathmatch: bool = False,
        task: TaskName | Task | None = None,
        max_cycles: int | None = None,
        last_frame: bool = False,
        render_mode: str | None = "rgb_array",
        seed: int | None = None,
        allow_open_port: bool = False,
    ) -> None:
        """Checks the options. The first `reset` starts the engines, and `close` ends them.

        Args:
            deathmatch: Whether players have weapons. The task of that name gives them one too.
            allow_open_port: Where there are no network namespaces, lets the engine open a UDP port on every interface.

        The other options are those of `wc_jax.env.parallel_env`. The only option of `reset` is `starts`, of which just
        the poses are used.
        """
        armed = deathmatch or task == "deathmatch"
        self._settings = Settings(frames=0, seed=seed or 0, deathmatch=armed, players=players)
        self._private = isolation.available()
        process.require_engine(may_open_port=self._private or allow_open_port, option="allow_open_port=True")
        super().__init__(
            self._settings.game,
            (_BLOCK, *self._settings.size),
            players,
            task=task,
            max_cycles=max_cycles,
            last_frame=last_frame,
            render_mode=render_mode,
            seed=seed,
        )

    def _poses(self, seed: int, starts: Sequence[Start] | None) -> np.ndarray:
        players = len(self.possible_agents)
        if starts is None:
            x, y, yaw = arena.sample_starts(np.random.default_rng(seed), arena.USUAL, players).T
            return np.column_stack([x, y, np.zeros(players), yaw, np.zeros(players)])
        if len(starts) != players or not all(isinstance(x, Start) and np.shape(x.pose) == (5,) for x in starts):
            raise InputError(f"starts: must be a list of {players} wc_jax.Start, each with a pose of five numbers")
        poses = np.array([start.pose for start in starts], float)
        if not (np.abs(poses[:, :2]) < arena.HALF).all():
            raise InputError(f"pose: is off the map; keep x and y between {-arena.HALF} and {arena.HALF}")
        return poses

    def _begin(self, seed: int, options: dict) -> Match:
        poses = self._poses(seed, options.get("starts"))
        for _ in range(_ATTEMPTS):  # Now and then an engine starts badly.
            self.session = self.session or Match(self._settings, private=self._private)
            try:
                self.session.place(poses)
                return self.session
            except process.MatchError as error:
                self.session = None
                cause = error
        raise InputError(f"ViZDoom failed {_ATTEMPTS} times ({cause}); reset again")

    def close(self) -> None:
        """Ends the engines."""
        if self.session:
            self.session.close()
        self.session = None


parallel_env = DoomEnv
"""PettingZoo's usual name for what makes an environment."""
