"""PettingZoo's interface, for any world that is stepped block by block. A model and the real game share it."""

import abc
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from wc_jax.api.actions import Action, BlockAction
from wc_jax.api.arguments import require_integer
from wc_jax.env import tasks
from wc_jax.env.tasks import Situation, Task, TaskName
from wc_jax.errors import InputError
from wc_jax.game import MAX_CLIENTS, Game


class Episode(Protocol):
    """The parts of a `Session` that an environment needs. A step has a `Step`'s `frames`, `poses` and `health`."""

    blocks: int
    latest: Any

    @property
    def teams(self) -> np.ndarray: ...

    def step(self, actions: Sequence[BlockAction]) -> Any: ...


class BlockEnv(ParallelEnv, abc.ABC):
    """The agents are `player_0`, `player_1` and so on. An episode ends for all of them at once.

    An observation has the block's `frames` [T, height, width, 3] and the agent's own `pose` [5] at their end. After a
    reset, all frames are frame 0. An action has `buttons`, which is 0 or 1 for each of `game.buttons`, and `turn`,
    which is the block's degrees of yaw and pitch. An `Action`, or a list of them, serves too.
    """

    def __init__(
        self,
        game: Game,
        video_shape: tuple[int, int, int],
        players: int,
        *,
        task: TaskName | Task | None,
        max_cycles: int | None,
        last_frame: bool,
        render_mode: str | None,
        seed: int | None,
    ) -> None:
        """Takes the frames, the height and the width of a block's video. `WorldEnv` explains the options."""
        require_integer("players", players, 1, MAX_CLIENTS)
        self.game = game
        self.metadata = {"name": "worldcast_v0", "render_modes": ["rgb_array"], "render_fps": game.fps / video_shape[0]}
        self.max_cycles = max_cycles
        self.render_mode = render_mode
        self.possible_agents = [f"player_{index}" for index in range(players)]
        self.session: Episode | None = None
        self._shape = (*video_shape, 3)
        self._task = tasks.find(task, game)
        self._last_frame = last_frame
        self._rng = np.random.default_rng(seed)
        self._ending: Any = None  # The step with which the task has ended the episode.
        self.observation_spaces = {agent: self._new_observation_space() for agent in self.possible_agents}
        self.action_spaces = {agent: self._new_action_space() for agent in self.possible_agents}

    def __getstate__(self) -> dict:
        """Leaves out the episode, so a copy must be reset."""
        return vars(self) | {"session": None, "_ending": None}

    @abc.abstractmethod
    def _begin(self, seed: int, options: dict) -> Episode:
        """Returns a new episode."""

    def _rewards(self, step: Any, of_task: np.ndarray) -> np.ndarray:
        return of_task

    def _info(self, step: Any, index: int) -> dict:
        return {}

    @property
    def _is_truncated(self) -> bool:
        return (
            self.max_cycles is not None and self.session is not None and self.session.blocks >= max(self.max_cycles, 1)
        )

    @property
    def agents(self) -> list[str]:  # type: ignore[override]
        """All agents while an episode runs, and else none. That follows the session, which may have been restored."""
        is_running = self.session and not self._is_truncated and self.session.latest is not self._ending
        return list(self.possible_agents) if is_running else []

    def _new_observation_space(self) -> spaces.Space:
        if self._last_frame:
            return spaces.Box(0, 255, self._shape[1:], np.uint8)
        frames = spaces.Box(0, 255, self._shape, np.uint8)
        return spaces.Dict(frames=frames, pose=spaces.Box(-np.inf, np.inf, (5,), np.float32))

    def _new_action_space(self) -> spaces.Dict:
        game = self.game
        limits = self._shape[0] * np.array([game.max_yaw_per_frame, game.max_pitch_per_frame], np.float32)
        return spaces.Dict(buttons=spaces.MultiBinary(len(game.buttons)), turn=spaces.Box(0 - limits, limits))

    def observation_space(self, agent: str) -> spaces.Space:
        """Returns the space of an agent's observations."""
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Dict:
        """Returns the space of an agent's actions."""
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        """Starts an episode. Its start and its noise follow from the `seed`, and without one they are new.

        `options` replace the environment's own for this episode, such as `starts`. Any other key is left alone, as
        PettingZoo requires.
        """
        if seed is not None:
            if not isinstance(seed, numbers.Integral) or seed < 0:
                raise InputError(f"seed: is {seed!r:.60}; choose a whole number from 0 on")
            self._rng = np.random.default_rng(seed)
        self.session = self._begin(int(self._rng.integers(2**31) if seed is None else seed % 2**31), options or {})
        return self._observations(self.session.latest), self._by_agent([{} for _ in self.possible_agents])

    def _situation(self, session: Episode) -> Situation:
        return Situation.of(self.game, session.latest.poses[:, -1], session.latest.health, session.teams)

    def step(self, actions: Mapping[str, Any]) -> tuple[dict, dict, dict, dict, dict]:
        """Plays a block."""
        if self.session is None or not self.agents:
            raise InputError("step: no episode is running; call reset first")
        if not isinstance(actions, Mapping) or set(actions) != set(self.agents):
            raise InputError(f"actions: must be a dict with the keys {', '.join(self.agents)}")
        before = self._situation(self.session)
        step = self.session.step([self._action(actions[agent]) for agent in self.agents])
        of_task, ended = self._task(before, self._situation(self.session))
        self._ending = step if ended else self._ending
        count = len(self.possible_agents)
        rewards = np.asarray(self._rewards(step, np.asarray(of_task)), float)
        if rewards.shape != (count,):
            raise InputError(f"reward: returned the shape {list(rewards.shape)}; return {count} numbers")
        return (
            self._observations(step),
            self._by_agent(rewards.tolist()),
            self._by_agent([bool(ended)] * count),
            self._by_agent([self._is_truncated] * count),
            self._by_agent([self._info(step, index) for index in range(count)]),
        )

    def render(self) -> np.ndarray | None:
        """Returns the players' newest frames side by side, as uint8 [height, players * width, 3]."""
        if self.render_mode is None or self.session is None:
            return None
        return np.concatenate(list(self.session.latest.frames[:, -1]), 1)

    def _by_agent(self, values: Sequence) -> dict:
        return dict(zip(self.possible_agents, values, strict=True))

    def _observations(self, step: Any) -> dict:
        if self._last_frame:
            return self._by_agent(step.frames[:, -1])
        frames = step.frames.repeat(self._shape[0] // step.frames.shape[1], 1)
        return self._by_agent(
            [{"frames": own, "pose": poses[-1]} for own, poses in zip(frames, step.poses, strict=True)]
        )

    def _action(self, action: Any) -> BlockAction:
        if not isinstance(action, Mapping):
            return action
        names = self.game.buttons
        shapes = {"buttons": (len(names),), "turn": (2,)}
        if set(action) != set(shapes) or any(np.shape(action[key]) != shape for key, shape in shapes.items()):
            raise InputError(
                f"actions: {action!r:.60} is not in the action space; give {len(names)} buttons and 2 turns"
            )
        if not np.isin(action["buttons"], (0, 1)).all():
            raise InputError(f"buttons: are {action['buttons']!r:.60}; give 0 or 1 for each, such as by sampling them")
        yaw, pitch = map(float, action["turn"])
        return Action([name for name, down in zip(names, action["buttons"], strict=True) if down], yaw=yaw, pitch=pitch)
