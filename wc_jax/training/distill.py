"""The gradients of stage 4: distribution matching distillation (DMD) on the student's own rollouts.

A frozen teacher gives the score of real video, and a critic learns the score of the student's. The student follows
their difference. `experiments/stage4_distill.py` has the updates and the loop.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import optax

from wc_jax.client.conditions import bind
from wc_jax.diffusion.samplers import Denoiser
from wc_jax.models.gathering import gather_all
from wc_jax.models.layers import Params
from wc_jax.parallel.mesh import BATCH, constrain
from wc_jax.spec import ModelSpec
from wc_jax.training import losses, self_forcing
from wc_jax.training.adapters import joined
from wc_jax.training.batches import as_trained, mean_over_microbatches
from wc_jax.training.config import DistillConfig
from wc_jax.training.optimizer import TrainState, make_optimizer
from wc_jax.training.self_forcing import Noise
from wc_jax.world.frames import Window

Bind = Callable[[Params, Window], Denoiser]
"""Makes a denoiser for a batch from a model's weights."""


class DistillState(NamedTuple):
    """All that stage 4 trains and checkpoints. The teacher is frozen, and so is not part of it."""

    student: TrainState
    critic: TrainState


class Frozen(NamedTuple):
    """All weights that stage 4 does not train."""

    teacher: Params
    student: Params | None = None  # The student's base, if only part of it trains.
    critic: Params | None = None  # The critic's, if only part of it trains. It is empty if the teacher is that base.

    def whole_student(self, trained: Params) -> Params:
        """Returns all of the student's weights."""
        return joined(self.student or {}, trained)

    def whole_critic(self, trained: Params) -> Params:
        """Returns all of the critic's weights."""
        return trained if self.critic is None else joined(self.critic or self.teacher, trained)


def optimizers(config: DistillConfig) -> tuple[optax.GradientTransformation, optax.GradientTransformation]:
    """Returns the student's optimizer and the critic's."""
    dtype = config.model.generator.dtype
    student = make_optimizer(config.optimizer, config.generator_updates, dtype)
    return student, make_optimizer(config.critic_optimizer, config.steps, dtype)


def initial_state(config: DistillConfig, student: Params, critic: Params) -> DistillState:
    """Returns the state at step 0, given the starting weights. Only the student can have an EMA."""
    student_optimizer, critic_optimizer = optimizers(config)
    return DistillState(
        TrainState.create(student, student_optimizer, config.ema), TrainState.create(critic, critic_optimizer)
    )


@dataclasses.dataclass(frozen=True)
class Distillation:
    """The student, the teacher and the critic of a run, as functions of their weights."""

    config: DistillConfig
    student: Bind
    teacher: Bind
    critic: Bind
    gather_student: bool = False  # Each device gets the whole student once for a rollout, instead of in every pass.

    @classmethod
    def of_generators(
        cls,
        config: DistillConfig,
        student: ModelSpec,
        teacher: ModelSpec,
        critic: ModelSpec,
        prompt: jax.Array | None,
        *,
        gather_student: bool = False,
    ) -> "Distillation":
        """Returns the distillation whose three models are the generators with these specs."""

        def binder(spec: ModelSpec, *, has_rays: bool = True) -> Bind:
            anchor = 0 if has_rays else None
            # All three are given the same controls, whichever encoding the teacher was trained on.
            conditioning = dataclasses.replace(spec.conditioning, clip_turns=student.conditioning.clip_turns)
            spec = dataclasses.replace(spec, conditioning=conditioning)
            return lambda params, batch: bind(spec, params, prompt, as_trained(student, batch), anchor=anchor)

        # Only the student has the release's quirk. A teacher that was trained with rays needs them.
        as_student = binder(student, has_rays=student.conditioning.rays_in_distillation)
        return cls(config, as_student, binder(teacher), binder(critic), gather_student)

    def generator_gradients(
        self, student: Params, critic: Params, frozen: Frozen, batch: Window, step: jax.Array
    ) -> tuple[jax.Array, Params]:
        """Returns the DMD loss, and its gradient with respect to the student's weights."""
        fixed = self._fixed(frozen.whole_student(student))

        def loss(params: Params, batch: Window, sampled: Noise) -> jax.Array:
            sample = self._sample(fixed, frozen.whole_student(params), batch, sampled)
            real = self.teacher(frozen.teacher, batch).bidirectional
            fake = self.critic(frozen.whole_critic(critic), batch).bidirectional
            return losses.dmd_loss(self.config.model.schedule, real, fake, sample, *self._score_noise(sampled))

        return self._gradients(loss, student, batch, step, stream=0)

    def critic_gradients(
        self, critic: Params, student: Params, frozen: Frozen, batch: Window, step: jax.Array
    ) -> tuple[jax.Array, Params]:
        """Returns the critic's flow-matching loss on the student's samples, and its gradient."""
        fixed = self._fixed(frozen.whole_student(student))

        def loss(params: Params, batch: Window, sampled: Noise) -> jax.Array:
            sample = self._sample(fixed, fixed, batch, sampled)
            fake = self.critic(frozen.whole_critic(params), batch).bidirectional
            return losses.critic_loss(self.config.model.schedule, fake, sample, *self._score_noise(sampled))

        return self._gradients(loss, critic, batch, step, stream=1)

    def _fixed(self, student: Params) -> Params:
        return gather_all(student, self.config.model.generator.dtype) if self.gather_student else student

    def _sample(self, fixed: Params, params: Params, batch: Window, sampled: Noise) -> jax.Array:
        """Rolls a window out with the student's `fixed` weights, and recomputes the exit step with `params`."""
        schedule = self.config.model.schedule
        context_timestep = self.config.model.sampling.context_level
        first = batch.frames.latents[:, :1]
        rollout = self_forcing.self_rollout(self.student(fixed, batch), schedule, context_timestep, first, sampled)
        return self_forcing.recompute_exit_step(
            self.student(params, batch), schedule, context_timestep, *rollout, sampled
        )

    def _score_noise(self, sampled: Noise) -> tuple[jax.Array, jax.Array]:
        """Returns the noise and the timesteps [B] at which teacher and critic see the samples."""
        shift = self.config.score_shift or self.config.model.schedule.shift
        return sampled.score_noise, losses.score_timestep(shift, sampled.score_draw)

    def _gradients(
        self, loss: Callable, params: Params, batch: Window, step: jax.Array, *, stream: int
    ) -> tuple[jax.Array, Params]:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self.config.seed), step), stream)
        shape = batch.frames.latents.shape
        sampled = self_forcing.draw(key, self.config.model.schedule, shape, random_exit=self.config.random_exit)
        gradient = functools.partial(jax.value_and_grad(loss), params)
        return mean_over_microbatches(gradient, self.config.accumulate, batch, constrain(sampled, BATCH))
