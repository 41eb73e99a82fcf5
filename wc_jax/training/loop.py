"""The one loop that minimises a loss, for stages 1 to 3 and for the state model."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import optax
from jax.sharding import Mesh, NamedSharding

from wc_jax.models.layers import Params
from wc_jax.parallel.mesh import BATCH, shardings
from wc_jax.training.batches import BatchSource, Metrics
from wc_jax.training.config import RunConfig
from wc_jax.training.optimizer import Learner, make_optimizer

Loss = Callable[[Params, Any, jax.Array], tuple[jax.Array, Metrics]]
"""From weights, a batch and a key to the loss and anything else to log."""


def initial_state(config: RunConfig, params: Params) -> Learner:
    return Learner.create(params, make_optimizer(config.optimizer, config.steps), config.ema)


def train_step(
    config: RunConfig, loss_of: Loss, state: Learner, batch: Any, step: jax.Array
) -> tuple[Learner, Metrics]:
    key = jax.random.fold_in(jax.random.key(config.seed), step)
    (loss, metrics), grads = jax.value_and_grad(loss_of, has_aux=True)(state.params, batch, key)
    state = state.update(make_optimizer(config.optimizer, config.steps), grads).average(config.ema, step)
    return state, {"loss": loss, "grad_norm": optax.tree.norm(grads), **metrics}


def train(
    config: RunConfig, loss_of: Loss, mesh: Mesh, state: Learner, batches: BatchSource, start: int = 0
) -> Iterator[tuple[Learner, Metrics]]:
    """Yields the state after each step from `start` on. The next step reuses its memory."""
    pure_step = functools.partial(train_step, config, loss_of)
    update = jax.jit(pure_step, donate_argnums=0, out_shardings=(shardings(state, mesh), None))
    for step, batch in zip(range(start, config.steps), batches(start), strict=False):
        with jax.set_mesh(mesh):
            state, metrics = update(state, jax.device_put(batch, NamedSharding(mesh, BATCH)), step)
        yield state, metrics
