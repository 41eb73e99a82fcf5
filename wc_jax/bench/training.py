"""The time of a training step of stages 2 and 4 on one device, with the optimizer."""

import dataclasses
import functools
from typing import Any

import jax

from wc_jax.bench import timing
from wc_jax.bench.workload import Workload, random_params, windows
from wc_jax.parallel.devices import memory_bytes
from wc_jax.spec import ModelConfig, ModelSpec
from wc_jax.training import cost, distill, flow, loop
from wc_jax.training.config import DistillConfig, EmaConfig, FlowConfig, LossConfig, StageConfig

_USABLE = 0.7  # Of the memory that the benchmark's other weights leave.


def _settings(work: Workload, stage: Any, layers: int) -> tuple[Any, ModelSpec]:
    """The paper's windows on an accelerator. A CPU gets those that take it seconds."""
    spec = dataclasses.replace(
        work.spec, generator=dataclasses.replace(work.spec.generator, layers=layers), stage=stage
    )
    model = ModelConfig(spec.generator, spec.conditioning, spec.schedule, spec.sampling)
    size, frames = (8, 9) if spec.generator.from_scratch else (1, 41)
    if jax.default_backend() == "cpu" and size == 1:
        frames = 21 if stage == 2 else 5
    common: dict = {"data": "", "steps": 1000, "batch_size": size, "frames": frames, "ema": EmaConfig(0.99)}
    if stage == 2:
        return FlowConfig(stage=2, model=model, loss=LossConfig(foreground_gain=2.0), **common), spec
    return DistillConfig(stage=4, model=model, **common), spec


def fitting(work: Workload, stage: Any) -> tuple[StageConfig, ModelSpec]:
    """A stage, cut to the layers that fit on the device."""
    room = _USABLE * (memory_bytes() - sum(x.nbytes for x in jax.tree.leaves(work.weights)))
    least = work.spec.generator.injector_block + 1
    for layers in range(work.spec.generator.layers, least - 1, -1):
        config, spec = _settings(work, stage, layers)
        if sum(sum(part.values()) for part in cost.memory(config, spec, 1, cost.state_shapes(config, spec))) < room:
            break
    return config, spec


def step_seconds(config: StageConfig, spec: ModelSpec, prompt: jax.Array | None) -> float:
    """For stage 4: a critic's update, and its share of a student's."""
    batch, weights = windows(spec, config.batch_size, config.frames), lambda: random_params(spec.param_shapes())

    def timed(update: Any, state: Any, *fixed: Any) -> tuple[float, Any]:
        states, update = [state], jax.jit(update, donate_argnums=0)

        def step() -> Any:
            states[0], metrics = update(states[0], *fixed, batch, 0)
            return metrics, states[0]

        return timing.median_seconds(step), states[0]

    if isinstance(config, FlowConfig):
        update = functools.partial(loop.train_step, config, flow.objective(spec, config.loss, prompt))
        return timed(update, loop.initial_state(config, weights()))[0]
    assert isinstance(config, DistillConfig)
    judge, state = dataclasses.replace(spec, stage=2), distill.initial_state(config, weights(), weights())
    update_student, update_critic = distill.updates(config, distill.generator_roles(spec, judge, judge, prompt))
    seconds, student = timed(update_student, state.student, weights(), state.critic.params)
    return seconds / config.generator_every + timed(update_critic, state.critic, student.params)[0]
