"""The time of a training step of stages 2 and 4 on one device, with the optimizer."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import optax

from wc_jax.bench.workload import Workload
from wc_jax.data.made_up import windows
from wc_jax.models.random_weights import random_params
from wc_jax.models.spec import ModelConfig, ModelSpec
from wc_jax.parallel.devices import memory_bytes
from wc_jax.system import timing
from wc_jax.training.config import DistillConfig, EmaConfig, FlowConfig, LossConfig, StageConfig
from wc_jax.training.objectives import distill, flow
from wc_jax.training.parameters.optimizer import TrainState, make_optimizer
from wc_jax.training.planning.plan import Plan

_USABLE = 0.7  # The fraction to use of the device memory that the benchmark's other weights leave.


def _settings(work: Workload, stage: Any, layers: int) -> tuple[Any, ModelSpec]:
    """Returns a stage's config and spec with that many `layers`.

    An accelerator gets the paper's windows. A CPU gets shorter ones, which take it seconds.
    """
    spec = dataclasses.replace(
        work.spec, generator=dataclasses.replace(work.spec.generator, layers=layers), stage=stage
    )
    model = ModelConfig(spec.generator, spec.conditioning, spec.schedule, spec.sampling)
    size = 8 if spec.generator.from_scratch else 1
    frames = 9 if spec.generator.from_scratch else 41
    if jax.default_backend() == "cpu" and size == 1:
        frames = 21 if stage == 2 else 5
    common: dict = {"data": "", "steps": 1000, "batch_size": size, "frames": frames, "ema": EmaConfig(0.99)}
    if stage == 2:
        return FlowConfig(stage=2, model=model, loss=LossConfig(foreground_gain=2.0), **common), spec
    return DistillConfig(stage=4, model=model, **common), spec


def fitting(work: Workload, stage: Any) -> tuple[StageConfig, ModelSpec]:
    """Returns a stage's config and spec, cut to the most layers that fit on the device."""
    room = _USABLE * (memory_bytes() - sum(x.nbytes for x in jax.tree.leaves(work.weights)))
    least = work.spec.generator.injector_block + 1
    for layers in range(work.spec.generator.layers, least - 1, -1):
        config, spec = _settings(work, stage, layers)
        if (plan := Plan.of(config, spec, 1, room)).peak < room:
            break
    return plan.config, spec


def step_seconds(config: StageConfig, spec: ModelSpec, prompt: jax.Array | None) -> float:
    """Returns the seconds of a gradient and the optimizer's update.

    For stage 4 (DMD) that is one critic update, plus the generator's divided by `config.generator_every`.
    """
    batch = windows(spec.game, spec.clock, spec.latent_shape, size=config.batch_size, frames=config.frames)
    optimizer = make_optimizer(config.optimizer, config.steps)

    def timed(gradients: Callable, *fixed: Any) -> float:
        def update(state: TrainState, *inputs: Any) -> TrainState:
            updates, opt_state = optimizer.update(gradients(state.params, *inputs)[1], state.opt_state, state.params)
            return state.replace(params=optax.apply_updates(state.params, updates), opt_state=opt_state)

        compiled = jax.jit(update, donate_argnums=0)
        states = [TrainState.create(jax.device_put(random_params(spec.param_shapes())), optimizer)]

        def step() -> TrainState:
            states[0] = compiled(states[0], *fixed, batch, 0)
            return states[0]

        return timing.median_seconds(step)

    if isinstance(config, FlowConfig):
        objective = flow.objective(spec, config.loss, prompt)
        return timed(lambda *inputs: objective.gradients(config, *inputs))
    assert isinstance(config, DistillConfig)
    bidirectional = dataclasses.replace(spec, stage=2)
    gather = config.gather_student == "on"
    dmd = distill.Distillation.of_generators(config, spec, bidirectional, bidirectional, prompt, gather_student=gather)
    others = jax.device_put(random_params(spec.param_shapes()))
    student, critic = (
        timed(x, others, distill.Frozen(others)) for x in (dmd.generator_gradients, dmd.critic_gradients)
    )
    return student / config.generator_every + critic
