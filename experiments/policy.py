"""A small policy that aims from what it sees, and its update by proximal policy optimisation (PPO).

The policy only turns. Its player walks at random, so that there is always something to follow.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from wc_jax.arrays import Array, Params
from wc_jax.game import Game
from wc_jax.world.frames import take

TURNS = np.array([-1, -0.5, -0.2, 0, 0.2, 0.5, 1], np.float32)
"""The turns that it chooses from, as fractions of the fastest."""

OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(2e-3))

_WALKING = 0.3  # The probability of holding each of the four keys in a step.
_DISCOUNT = 0.7
_LAMBDA = 0.7
_CLIP = 0.3
_ENTROPY = 0.01
_EPOCHS = 4
_MINIBATCH = 64


class Policy(nn.Module):
    """Reads a latent frame [..., H, W, C], and returns the logits of `TURNS` and the value."""

    @nn.compact
    def __call__(self, latents: Array) -> tuple[jax.Array, jax.Array]:
        columns = nn.relu(nn.Dense(16)(nn.relu(nn.Dense(64)(latents)))).max(-3)
        x = nn.relu(nn.Dense(64)(jax.lax.collapse(columns, -2)))
        return nn.Dense(len(TURNS), kernel_init=nn.initializers.zeros)(x), nn.Dense(1)(x)[..., 0]


class Experience(NamedTuple):
    """What agents saw, chose and gained. Every array starts with [episodes, steps, agents]."""

    latents: Array
    choice: Array
    reward: Array


def apply(params: Params, latents: Array) -> tuple[jax.Array, jax.Array]:
    """Returns the logarithm of each turn's probability, and the value."""
    logits, value = Policy().apply({"params": params}, latents)
    return jax.nn.log_softmax(logits), value  # type: ignore[return-value]


def act(game: Game, frames: int, params: Params, latents: Array, key: jax.Array) -> tuple[jax.Array, dict]:
    """Returns each agent's choice [N], and the actions of a step of that many video `frames`."""
    turn_key, walk_key = jax.random.split(key)
    choice = jax.random.categorical(turn_key, apply(params, latents)[0])
    yaw = jnp.asarray(TURNS)[choice] * frames * game.max_yaw_per_frame
    chances = _WALKING * np.isin(game.buttons, game.walk_buttons)
    buttons = jax.random.bernoulli(walk_key, chances, (len(latents), len(chances)))
    return choice, {"buttons": buttons, "turn": jnp.stack([yaw, jnp.zeros_like(yaw)], -1)}


def _advantages(rewards: Array, values: jax.Array) -> jax.Array:
    """Returns generalised advantage estimates [episodes, steps - 1, agents]. The last step only lends its value."""
    errors = rewards[:, :-1] + _DISCOUNT * values[:, 1:] - values[:, :-1]
    later = np.arange(errors.shape[1]) - np.arange(errors.shape[1])[:, None]
    return jnp.einsum("st,eta->esa", np.triu((_DISCOUNT * _LAMBDA) ** np.abs(later)), errors)


@jax.jit
def update(params: Params, state: optax.OptState, played: Experience, key: jax.Array) -> tuple[Params, optax.OptState]:
    """Returns the weights and the optimizer's state after a few passes over the episodes that were just `played`."""
    old, values = apply(params, played.latents)
    advantages = _advantages(played.reward, values)
    rows = (*take((played.latents, played.choice, old), np.s_[:, :-1]), advantages, advantages + values[:, :-1])
    rows = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 3), rows)

    def loss(params: Params, latents: Array, choice: Array, old: Array, advantage: Array, target: Array) -> jax.Array:
        new, value = apply(params, latents)
        ratio = jnp.exp(jnp.take_along_axis(new - old, choice[:, None], 1)[:, 0])
        advantage = (advantage - advantage.mean()) / (advantages.std() + 1e-6)
        gain = jnp.minimum(ratio * advantage, ratio.clip(1 - _CLIP, 1 + _CLIP) * advantage)
        entropy = -(jnp.exp(new) * new).sum(1)
        return jnp.mean(optax.l2_loss(value, target) - gain - _ENTROPY * entropy)

    def descend(carry: tuple[Params, optax.OptState], chosen: jax.Array) -> tuple:
        params, state = carry
        updates, state = OPTIMIZER.update(jax.grad(loss)(params, *take(rows, chosen)), state)
        return (optax.apply_updates(params, updates), state), None

    minibatches = jax.random.randint(key, (-(-_EPOCHS * advantages.size // _MINIBATCH), _MINIBATCH), 0, advantages.size)
    return jax.lax.scan(descend, (params, state), minibatches)[0]
