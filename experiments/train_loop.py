"""The step and the loop of every run that trains one model: stages 1 to 3, and the state model."""

import jax
import optax
from jaxtyping import PyTree

from wc_jax.arrays import Params
from wc_jax.training.feeding.batches import Metrics
from wc_jax.training.jobs.job import Job
from wc_jax.training.objectives.objective import Objective
from wc_jax.training.parameters.optimizer import TrainState, ema_rate, if_finite, run_optimizer


def minimise(objective: Objective, job: Job) -> None:
    """Minimises an objective, with one optax update for each step."""
    config = job.config
    run = job.run
    optimizer = run_optimizer(config)
    held_out_loss = objective.validator(config, job.pod, job.held_out)

    @job.pod.jit_step
    def train_step(state: TrainState, base: Params, batch: PyTree, step: jax.Array) -> tuple[TrainState, Metrics]:
        metrics, grads = objective.gradients(config, state.params, batch, step, base)
        updates, opt_state = optimizer.update(grads, state.opt_state, state.params)
        params = optax.apply_updates(state.params, updates)
        ema = state.ema and optax.incremental_update(params, state.ema, ema_rate(config.ema, step))
        grad_norm = optax.tree.norm(grads)
        return if_finite(grad_norm, TrainState(params, opt_state, ema), state), metrics | {"grad_norm": grad_norm}

    state = job.initial_state()  # From the last checkpoint, if there is one.
    job.validate_if_due(run.start, held_out_loss, state.eval_params)
    for step in run.steps():
        state, metrics = train_step(state, job.base, job.batches[step], step)

        run.log(step + 1, metrics)
        run.save_if_due(step + 1, state)
        job.validate_if_due(step + 1, held_out_loss, state.eval_params)
    job.export(state.eval_params)
