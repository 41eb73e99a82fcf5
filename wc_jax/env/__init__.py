"""Environments for agents, in which one step is one block of video.

`make` gives pure functions on arrays, `parallel_env` a PettingZoo environment, and `SingleAgent` a Gymnasium one.
"""

from wc_jax.env.model_env import WorldEnv
from wc_jax.env.pure import PureEnv, State, make
from wc_jax.env.single import SingleAgent
from wc_jax.env.tasks import Situation

parallel_env = WorldEnv
"""PettingZoo's usual name for what makes an environment."""

__all__ = ["PureEnv", "SingleAgent", "Situation", "State", "WorldEnv", "make", "parallel_env"]
