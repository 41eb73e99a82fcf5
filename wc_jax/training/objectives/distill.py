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

from wc_jax.diffusion.samplers import Denoiser
from wc_jax.models import serving
from wc_jax.models.conditions import bind
from wc_jax.models.layers import Params
from wc_jax.models.spec import ModelSpec
from wc_jax.parallel.mesh import BATCH, constrain
from wc_jax.training.config import DistillConfig
from wc_jax.training.feeding.batches import as_trained, mean_over_microbatches
from wc_jax.training.objectives import losses, self_forcing
from wc_jax.training.objectives.self_forcing import Noise
from wc_jax.training.parameters.adapters import joined
from wc_jax.training.parameters.optimizer import TrainState, make_optimizer
from wc_jax.world.frames import Window

Bind = Callable[[Params, Window], Denoiser]
"""Makes a denoiser for a batch from a model's weights."""

Rollout = tuple[jax.Array, jax.Array]
"""What `self_forcing.self_rollout` returns."""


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
    for_rollouts: Callable[[Params], Params] = dict  # Gives the student's weights the form in which they roll out.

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
        """Returns the distillation whose three models are the generators with these specs.

        With `gather_student`, each device rolls out with a whole copy of the student, as a client holds it.
        """

        def binder(spec: ModelSpec, *, has_rays: bool = True) -> Bind:
            anchor = 0 if has_rays else None
            # All three are given the same controls, whichever encoding the teacher was trained on.
            conditioning = dataclasses.replace(spec.conditioning, clip_turns=student.conditioning.clip_turns)
            spec = dataclasses.replace(spec, conditioning=conditioning)
            return lambda params, batch: bind(spec, params, prompt, as_trained(student, batch), anchor=anchor)

        # Only the student has the release's quirk. A teacher that was trained with rays needs them.
        as_student = binder(student, has_rays=student.conditioning.rays_in_distillation)
        as_client = functools.partial(serving.for_clients, student.generator, prompt=prompt)
        return cls(config, as_student, binder(teacher), binder(critic), as_client if gather_student else dict)

    def generator_gradients(
        self, student: Params, critic: Params, frozen: Frozen, batch: Window, step: jax.Array
    ) -> tuple[jax.Array, Params]:
        """Returns the DMD loss, and its gradient with respect to the student's weights."""

        def loss(params: Params, batch: Window, sampled: Noise, rollout: Rollout) -> jax.Array:
            sample = self._sample(frozen.whole_student(params), batch, sampled, rollout)
            real = self.teacher(frozen.teacher, batch).bidirectional
            fake = self.critic(frozen.whole_critic(critic), batch).bidirectional
            return losses.dmd_loss(self.config.model.schedule, real, fake, sample, *self._score_noise(sampled))

        return self._gradients(loss, student, frozen.whole_student(student), batch, step, stream=0)

    def critic_gradients(
        self, critic: Params, student: Params, frozen: Frozen, batch: Window, step: jax.Array
    ) -> tuple[jax.Array, Params]:
        """Returns the critic's flow-matching loss on the student's samples, and its gradient."""
        student = frozen.whole_student(student)

        def loss(params: Params, batch: Window, sampled: Noise, rollout: Rollout) -> jax.Array:
            sample = self._sample(student, batch, sampled, rollout)
            fake = self.critic(frozen.whole_critic(params), batch).bidirectional
            return losses.critic_loss(self.config.model.schedule, fake, sample, *self._score_noise(sampled))

        return self._gradients(loss, critic, student, batch, step, stream=1)

    def _sample(self, student: Params, batch: Window, sampled: Noise, rollout: Rollout) -> jax.Array:
        """Computes a rollout's exit step again, in one pass that can carry the gradient."""
        model = self.config.model
        return self_forcing.recompute_exit_step(
            self.student(student, batch), model.schedule, model.sampling.context_level, *rollout, sampled
        )

    def _score_noise(self, sampled: Noise) -> tuple[jax.Array, jax.Array]:
        """Returns the noise and the timesteps [B] at which teacher and critic see the samples."""
        shift = self.config.score_shift or self.config.model.schedule.shift
        return sampled.score_noise, losses.score_timestep(shift, sampled.score_draw)

    def _gradients(
        self, loss: Callable, params: Params, student: Params, batch: Window, step: jax.Array, *, stream: int
    ) -> tuple[jax.Array, Params]:
        """Rolls the whole `student` out without gradient, and returns the `loss` of that with its gradient."""
        model = self.config.model
        fixed = self.for_rollouts(student)

        def gradient(batch: Window, sampled: Noise) -> tuple[jax.Array, Params]:
            first = batch.frames.latents[:, :1]
            rollout = self_forcing.self_rollout(
                self.student(fixed, batch), model.schedule, model.sampling.context_level, first, sampled
            )
            return jax.value_and_grad(loss)(params, batch, sampled, rollout)

        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self.config.seed), step), stream)
        shape = batch.frames.latents.shape
        sampled = self_forcing.draw(key, model.schedule, shape, random_exit=self.config.random_exit)
        return mean_over_microbatches(gradient, self.config.accumulate, batch, constrain(sampled, BATCH))
