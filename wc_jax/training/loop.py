"""The one loop that minimises a loss, for stages 1 to 3 and for the state model."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import optax
from jax.sharding import Mesh

from wc_jax.models.layers import Params
from wc_jax.parallel.mesh import shardings
from wc_jax.training.batches import BatchSource, Metrics, mean_over_parts, on_mesh
from wc_jax.training.config import RunConfig
from wc_jax.training.optimizer import Learner, make_optimizer


class Objective(NamedTuple):
    draw: Callable[[jax.Array, Any], Any]  # From a key and a batch to all that is random, with B in front.
    loss: Callable[[Params, Any, Any], tuple[jax.Array, Metrics]]  # Of weights, a batch and its draws.


def initial_state(config: RunConfig, params: Params) -> Learner:
    return Learner.create(params, make_optimizer(config.optimizer, config.steps), config.ema)


def train_step(
    config: RunConfig, objective: Objective, state: Learner, batch: Any, step: jax.Array
) -> tuple[Learner, Metrics]:
    draws = objective.draw(jax.random.fold_in(jax.random.key(config.seed), step), batch)
    gradient = functools.partial(jax.value_and_grad(objective.loss, has_aux=True), state.params)
    (loss, metrics), grads = mean_over_parts(gradient, config.accumulate, batch, draws)
    state = state.update(make_optimizer(config.optimizer, config.steps), grads).average(config.ema, step)
    return state, {"loss": loss, "grad_norm": optax.tree.norm(grads), **metrics}


def train(
    config: RunConfig, objective: Objective, mesh: Mesh, state: Learner, batches: BatchSource, start: int = 0
) -> Iterator[tuple[Learner, Metrics]]:
    """Yields the state after each step from `start` on. The next step reuses its memory."""
    pure_step = functools.partial(train_step, config, objective)
    update = jax.jit(pure_step, donate_argnums=0, out_shardings=(shardings(state, mesh), None))
    placed = on_mesh(batches(start), mesh, config.batch_size)
    for step, (batch, waited) in zip(range(start, config.steps), placed, strict=False):
        with jax.set_mesh(mesh):
            state, metrics = update(state, batch, step)
        yield state, metrics | {"data_seconds": waited}
