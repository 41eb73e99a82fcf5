"""Stage 4: distribution matching on the student's own rollouts, against a frozen teacher and a trained critic."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import flax.struct
import jax
import optax
from jax.sharding import Mesh

from wc_jax.client.conditions import bind
from wc_jax.diffusion.samplers import Denoiser
from wc_jax.models.layers import Params
from wc_jax.parallel.mesh import shardings
from wc_jax.spec import ModelSpec
from wc_jax.training import losses, self_rollout
from wc_jax.training.batches import BatchSource, Metrics, as_trained, mean_over_parts, on_mesh
from wc_jax.training.config import DistillConfig
from wc_jax.training.optimizer import Learner, make_optimizer
from wc_jax.training.self_rollout import Draws
from wc_jax.world.frames import Window

Bind = Callable[[Params, Window], Denoiser]


@dataclasses.dataclass(frozen=True)
class Roles:
    """How each of the three sets of weights becomes a denoiser for a batch."""

    student: Bind
    teacher: Bind
    critic: Bind


class DistillState(flax.struct.PyTreeNode):
    student: Learner
    critic: Learner

    @property
    def exported(self) -> Params:
        return self.student.exported


def generator_roles(student: ModelSpec, teacher: ModelSpec, critic: ModelSpec, prompt: jax.Array | None) -> Roles:
    anchor = 0 if student.conditioning.rays_in_distillation else None

    def role(spec: ModelSpec) -> Bind:
        # All three are given the same controls, whichever encoding the teacher was trained on.
        conditioning = dataclasses.replace(spec.conditioning, clip_turns=student.conditioning.clip_turns)
        spec = dataclasses.replace(spec, conditioning=conditioning)
        return lambda params, batch: bind(spec, params, prompt, as_trained(student, batch), anchor)

    return Roles(role(student), role(teacher), role(critic))


def optimizers(config: DistillConfig) -> tuple[optax.GradientTransformation, optax.GradientTransformation]:
    """The student's and the critic's."""
    student = make_optimizer(config.optimizer, config.generator_updates)
    return student, make_optimizer(config.critic_optimizer, config.steps)


def initial_state(config: DistillConfig, student: Params, critic: Params) -> DistillState:
    student_optimizer, critic_optimizer = optimizers(config)
    return DistillState(
        Learner.create(student, student_optimizer, config.ema), Learner.create(critic, critic_optimizer)
    )


def updates(config: DistillConfig, roles: Roles) -> tuple[Callable, Callable]:
    """The student's update and the critic's, as pure functions."""
    schedule, level = config.model.schedule, config.model.sampling.context_level
    student_optimizer, critic_optimizer = optimizers(config)

    def draw(batch: Window, step: jax.Array, stream: int) -> Draws:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(config.seed), step), stream)
        return self_rollout.draw(key, schedule, batch.frames.latents.shape)

    def generate(params: Params, batch: Window, draws: Draws) -> tuple[jax.Array, ...]:
        """A sample that is differentiable in `params`, with the noise and the draw at which to judge it."""
        frozen, first = roles.student(jax.lax.stop_gradient(params), batch), batch.frames.latents[:, :1]
        generated, inputs = self_rollout.roll_out(frozen, schedule, level, first, draws)
        sample = self_rollout.replay(roles.student(params, batch), schedule, level, generated, inputs, draws)
        return sample, draws.score_noise, draws.score_draw

    def update_student(student: Learner, teacher: Params, critic: Params, batch: Window, step: jax.Array) -> Any:
        def loss_of(params: Params, batch: Window, draws: Draws) -> jax.Array:
            real, fake = roles.teacher(teacher, batch).bidirectional, roles.critic(critic, batch).bidirectional
            return losses.matching_loss(schedule, real, fake, *generate(params, batch, draws))

        gradient = functools.partial(jax.value_and_grad(loss_of), student.params)
        loss, grads = mean_over_parts(gradient, config.accumulate, batch, draw(batch, step, stream=0))
        student = student.update(student_optimizer, grads).average(config.ema, step)
        return student, {"generator_loss": loss, "generator_grad_norm": optax.tree.norm(grads)}

    def update_critic(critic: Learner, student: Params, batch: Window, step: jax.Array) -> Any:
        def loss_of(params: Params, batch: Window, draws: Draws) -> jax.Array:
            judge = roles.critic(params, batch).bidirectional
            return losses.critic_loss(schedule, judge, *generate(student, batch, draws))

        gradient = functools.partial(jax.value_and_grad(loss_of), critic.params)
        loss, grads = mean_over_parts(gradient, config.accumulate, batch, draw(batch, step, stream=1))
        return critic.update(critic_optimizer, grads), {"critic_loss": loss, "critic_grad_norm": optax.tree.norm(grads)}

    return update_student, update_critic


def train(
    config: DistillConfig,
    roles: Roles,
    mesh: Mesh,
    state: DistillState,
    teacher: Params,
    student_batches: BatchSource,
    critic_batches: BatchSource,
    start: int = 0,
) -> Iterator[tuple[DistillState, Metrics]]:
    """Yields the state after each step from `start` on. `student_batches` counts student updates, not steps."""
    student, critic = state.student, state.critic
    update_student, update_critic = (
        jax.jit(update, donate_argnums=0, out_shardings=(shardings(learner, mesh), None))
        for update, learner in zip(updates(config, roles), (student, critic), strict=True)
    )
    for_student = on_mesh(student_batches(math.ceil(start / config.generator_every)), mesh, config.batch_size)
    for_critic = on_mesh(critic_batches(start), mesh, config.batch_size)
    for step in range(start, config.steps):
        student_metrics, waited = {}, 0.0
        with jax.set_mesh(mesh):
            if step % config.generator_every == 0:
                batch, waited = next(for_student)
                student, student_metrics = update_student(student, teacher, critic.params, batch, step)
            batch, waited_again = next(for_critic)
            critic, critic_metrics = update_critic(critic, student.params, batch, step)
        yield DistillState(student, critic), student_metrics | critic_metrics | {"data_seconds": waited + waited_again}
