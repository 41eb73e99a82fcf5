"""A PettingZoo environment over a session, in which one step is one block of video."""

import inspect
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from wc_jax.api.actions import Action, BlockAction
from wc_jax.api.model import WorldModel, load
from wc_jax.api.session import Session, Step
from wc_jax.errors import InputError

Reward = Callable[[Step], Sequence[float] | np.ndarray]
"""Takes a step, and returns each player's reward."""

_SESSION_OPTIONS = inspect.signature(WorldModel.session).parameters.keys() - {"self", "players"}


class WorldEnv(ParallelEnv):
    """The agents are `player_0`, `player_1` and so on. None of them ever terminates.

    An observation has the block's `frames` [T, height, width, 3] and the agent's own `pose` [5] at their end. After a
    reset, all frames are frame 0. An action has `buttons`, which is 0 or 1 for each of `model.game.buttons`, and
    `turn`, which is the block's degrees of yaw and pitch. An `Action`, or a list of them, serves too.

    Attributes:
        session: The episode's session, whose `snapshot` and `restore` branch it.
    """

    metadata: ClassVar[dict] = {"name": "worldcast_v0", "render_modes": ["rgb_array"]}

    def __init__(
        self,
        model: WorldModel | str | os.PathLike = "doom",
        players: int | None = None,
        *,
        reward: Reward | None = None,
        max_cycles: int | None = None,
        render_mode: str | None = "rgb_array",
        **options: Any,
    ) -> None:
        """Loads the model. Nothing is generated before `reset`.

        Args:
            model: A model, or what `wc_jax.load` takes.
            players: The number of agents. By default there is one for each of `starts`, or else 2.
            reward: The reward function. Without one, all rewards are 0.
            max_cycles: The number of steps after which an episode is truncated. By default it never is.
            render_mode: With "rgb_array", `render` returns the players' views side by side.
            **options: Further arguments of `WorldModel.session`, such as `starts` or `round`.
        """
        if unknown := options.keys() - _SESSION_OPTIONS:
            raise InputError(f"{min(unknown)}: is no option of the environment; see help(wc_jax.env.WorldEnv)")
        if players is None:
            players = len(options["starts"]) if options.get("starts") else 2
        self.model = model if isinstance(model, WorldModel) else load(model)
        self.max_cycles = max_cycles
        self.render_mode = render_mode
        self.possible_agents = [f"player_{index}" for index in range(players)]
        self.session: Session | None = None
        self._reward = reward
        self._rng = np.random.default_rng(options.pop("seed", None))
        self._options = options
        self.observation_spaces = {agent: self._new_observation_space() for agent in self.possible_agents}
        self.action_spaces = {agent: self._new_action_space() for agent in self.possible_agents}

    @property
    def agents(self) -> list[str]:  # type: ignore[override]
        """All agents while an episode runs, and else none. That follows the session, which may have been restored."""
        is_running = self.session and (self.max_cycles is None or self.session.blocks < max(self.max_cycles, 1))
        return list(self.possible_agents) if is_running else []

    def _new_observation_space(self) -> spaces.Dict:
        frames = spaces.Box(0, 255, (self.model.clock.block_frames, *self.model.frame_size, 3), np.uint8)
        return spaces.Dict(frames=frames, pose=spaces.Box(-np.inf, np.inf, (5,), np.float32))

    def _new_action_space(self) -> spaces.Dict:
        game = self.model.game
        limits = self.model.clock.block_frames * np.array(
            [game.max_yaw_per_frame, game.max_pitch_per_frame], np.float32
        )
        return spaces.Dict(buttons=spaces.MultiBinary(len(game.buttons)), turn=spaces.Box(0 - limits, limits))

    def observation_space(self, agent: str) -> spaces.Dict:
        """Returns the space of an agent's observations."""
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Dict:
        """Returns the space of an agent's actions."""
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        """Starts an episode. Without a `seed`, it gets new noise.

        `options` replace arguments of `WorldModel.session` for this episode, such as `starts` or `round`. Any other key
        is left alone, as PettingZoo requires.
        """
        if seed is not None:
            if not isinstance(seed, numbers.Integral) or seed < 0:
                raise InputError(f"seed: is {seed!r:.60}; choose a whole number from 0 on")
            self._rng = np.random.default_rng(seed)
        changes = {key: value for key, value in (options or {}).items() if key in _SESSION_OPTIONS - {"seed"}}
        arguments = self._options | changes
        if changes.keys() & {"data", "round"}:
            arguments["starts"] = changes.get("starts")
        elif "starts" in changes:
            arguments |= {"data": None, "round": None}
        noise = int(self._rng.integers(2**31)) if seed is None else seed % 2**31
        self.session = self.model.session(len(self.possible_agents), seed=noise, **arguments)
        return self._observations(self.session.first), self._by_agent([{} for _ in self.agents])

    def step(self, actions: Mapping[str, Any]) -> tuple[dict, dict, dict, dict, dict]:
        """Generates a block. Each agent's info has its `field`, `depth` and `memory`, as in `Step`."""
        if self.session is None or not self.agents:
            raise InputError("step: no episode is running; call reset first")
        if not isinstance(actions, Mapping) or set(actions) != set(self.agents):
            raise InputError(f"actions: must be a dict with the keys {', '.join(self.agents)}")
        step = self.session.step([self._action(actions[agent]) for agent in self.agents])
        count = len(self.possible_agents)
        rewards = np.asarray(self._reward(step) if self._reward else np.zeros(count), float)
        if rewards.shape != (count,):
            raise InputError(f"reward: returned the shape {list(rewards.shape)}; return {count} numbers")
        infos = [
            {
                "field": None if step.field is None else step.field[index],
                "depth": None if step.depth is None else step.depth[index],
                "memory": (int(step.memory.owner[index]), int(step.memory.block[index])),
            }
            for index in range(count)
        ]
        return (
            self._observations(step),
            self._by_agent(rewards.tolist()),
            self._by_agent([False] * count),
            self._by_agent([not self.agents] * count),
            self._by_agent(infos),
        )

    def render(self) -> np.ndarray | None:
        """Returns the players' newest frames side by side, as uint8 [height, players * width, 3]."""
        if self.render_mode is None or self.session is None:
            return None
        return np.concatenate(list(self.session.latest.frames[:, -1]), 1)

    def _by_agent(self, values: Sequence) -> dict:
        return dict(zip(self.possible_agents, values, strict=True))

    def _observations(self, step: Step) -> dict:
        frames = step.frames.repeat(self.model.clock.block_frames // step.frames.shape[1], 1)
        return self._by_agent(
            [{"frames": own, "pose": poses[-1]} for own, poses in zip(frames, step.poses, strict=True)]
        )

    def _action(self, action: Any) -> BlockAction:
        if not isinstance(action, Mapping):
            return action
        names = self.model.game.buttons
        shapes = {"buttons": (len(names),), "turn": (2,)}
        if set(action) != set(shapes) or any(np.shape(action[key]) != shape for key, shape in shapes.items()):
            raise InputError(
                f"actions: {action!r:.60} is not in the action space; give {len(names)} buttons and 2 turns"
            )
        if not np.isin(action["buttons"], (0, 1)).all():
            raise InputError(f"buttons: are {action['buttons']!r:.60}; give 0 or 1 for each, such as by sampling them")
        yaw, pitch = map(float, action["turn"])
        return Action([name for name, down in zip(names, action["buttons"], strict=True) if down], yaw=yaw, pitch=pitch)


parallel_env = WorldEnv
"""PettingZoo's usual name for what makes an environment."""
