"""Gymnasium's interface, for one player of a PettingZoo environment."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from wc_jax.env.parallel import BlockEnv


class SingleAgent(gymnasium.Env):
    """The first player of `world`, which is a model or the real game.

    `others` takes the observation of any other player, and returns its action. Without it they act at random.
    """

    def __init__(self, world: BlockEnv, others: Callable[[Any], Any] | None = None) -> None:
        self.world = world
        self._agent, *self._rest = world.possible_agents
        self._others = others
        self._seen: dict = {}
        self.observation_space = world.observation_space(self._agent)
        self.action_space = world.action_space(self._agent)
        self.render_mode = world.render_mode
        self.metadata = world.metadata

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        """Starts an episode. The `seed` also decides the others' random actions."""
        self._seen, infos = self.world.reset(seed, options)
        super().reset(seed=seed)
        for agent in self._rest:
            self.world.action_space(agent).seed(int(self.np_random.integers(2**31)))
        return self._seen[self._agent], infos[self._agent]

    def _action_of(self, agent: str) -> Any:
        return self._others(self._seen[agent]) if self._others else self.world.action_space(agent).sample()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        """Plays a block."""
        actions = {agent: self._action_of(agent) for agent in self.world.agents[1:]}
        self._seen, rewards, ended, truncated, infos = self.world.step(actions | {self._agent: action})
        agent = self._agent
        return self._seen[agent], rewards[agent], ended[agent], truncated[agent], infos[agent]

    def render(self) -> np.ndarray | None:  # type: ignore[override]
        """Returns all players' views side by side."""
        return self.world.render()

    def close(self) -> None:
        """Closes the world."""
        self.world.close()
