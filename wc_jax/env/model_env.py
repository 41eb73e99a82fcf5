"""A PettingZoo environment over a model's session."""

import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from wc_jax.api.loading import load
from wc_jax.api.model import WorldModel
from wc_jax.api.session import Session, Step
from wc_jax.env.parallel import BlockEnv
from wc_jax.env.tasks import Task, TaskName
from wc_jax.errors import InputError

Reward = Callable[[Step], Sequence[float] | np.ndarray]
"""Takes a step, and returns each player's reward."""

_SESSION_OPTIONS = inspect.signature(WorldModel.session).parameters.keys() - {"self", "players", "seed"}


class WorldEnv(BlockEnv):
    """An environment whose world is a model. Each agent's info has its `field`, `depth` and `memory`, as in `Step`.

    Attributes:
        session: The episode's session, whose `snapshot` and `restore` branch it.
    """

    session: Session | None

    def __init__(
        self,
        model: WorldModel | str | os.PathLike = "doom",
        players: int | None = None,
        *,
        task: TaskName | Task | None = None,
        reward: Reward | None = None,
        max_cycles: int | None = None,
        last_frame: bool = False,
        render_mode: str | None = "rgb_array",
        seed: int | None = None,
        **options: Any,
    ) -> None:
        """Loads the model. Nothing is generated before `reset`.

        Args:
            model: A model, or what `wc_jax.load` takes.
            players: The number of agents. By default there is one for each of `starts`, or else 2.
            task: "aim", "deathmatch", or a function as in `wc_jax.env.tasks`. It gives the rewards and the end.
            reward: A function of the whole step, whose rewards replace the task's.
            max_cycles: The number of steps after which an episode is truncated. By default it never is.
            last_frame: Whether an observation is just the block's last picture, as wrappers for images expect.
            render_mode: With "rgb_array", `render` returns the players' views side by side.
            seed: The seed of the episodes that are reset without one.
            **options: Further arguments of `WorldModel.session`. Without `starts` or a `round`, starts are random.
        """
        if unknown := options.keys() - _SESSION_OPTIONS:
            raise InputError(f"{min(unknown)}: is no option of the environment; see help(wc_jax.env.WorldEnv)")
        if players is None:
            players = len(options["starts"]) if options.get("starts") else 2
        self.model = model if isinstance(model, WorldModel) else load(model)
        self._reward = reward
        self._options = options
        super().__init__(
            self.model.game,
            (self.model.clock.block_frames, *self.model.frame_size),
            players,
            task=task,
            max_cycles=max_cycles,
            last_frame=last_frame,
            render_mode=render_mode,
            seed=seed,
        )

    def _begin(self, seed: int, options: dict) -> Session:
        changes = {key: value for key, value in options.items() if key in _SESSION_OPTIONS}
        arguments = self._options | changes
        if changes.keys() & {"data", "round"}:
            arguments["starts"] = changes.get("starts")
        elif "starts" in changes:
            arguments |= {"data": None, "round": None}
        players = len(self.possible_agents)
        if arguments.get("starts") is None and arguments.get("round") is None:
            data = arguments.pop("data", None)
            map = arguments["map"] = arguments.get("map") or self.model.open_round(data).id.map
            arguments["starts"] = self.model.random_starts(players, seed=seed, data=data, map=map)
        return self.model.session(players, seed=seed, **arguments)

    def _rewards(self, step: Step, of_task: np.ndarray) -> np.ndarray:
        return np.asarray(self._reward(step)) if self._reward else of_task

    def _info(self, step: Step, index: int) -> dict:
        return {
            "field": None if step.field is None else step.field[index],
            "depth": None if step.depth is None else step.depth[index],
            "memory": (int(step.memory.owner[index]), int(step.memory.block[index])),
        }
