"""The gradients of stage 4: distribution matching distillation (DMD) on the student's own rollouts.

A frozen teacher gives the score of real video, and a critic learns the score of the student's. The student follows
their difference. `experiments/stage4_distill.py` has the updates and the loop.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from wc_jax.arrays import Latents, Params, Timesteps
from wc_jax.client.rollout import Bind, Rollout
from wc_jax.data.examples import Batch, MemoryWindow
from wc_jax.diffusion.samplers import WindowFlow
from wc_jax.models import serving
from wc_jax.models.conditions import bind
from wc_jax.models.generator import Generator
from wc_jax.models.spec import ModelSpec
from wc_jax.parallel.mesh import BATCH, constrain
from wc_jax.training.config import DistillConfig
from wc_jax.training.feeding.batches import as_trained, mean_over_microbatches
from wc_jax.training.objectives import losses, self_forcing
from wc_jax.training.objectives.self_forcing import GrowingCache, LongSelfForcing, Noise, SelfForcing
from wc_jax.training.parameters.adapters import joined
from wc_jax.training.parameters.optimizer import TrainState, make_optimizer
from wc_jax.world.frames import Window

Model = Callable[[Params], Bind]
"""Takes a model's weights, and returns the function that binds them to a batch."""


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
    student: Model
    teacher: Model
    critic: Model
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

        def binder(spec: ModelSpec, *, has_rays: bool = True) -> Model:
            # All three are given the same controls, whichever encoding the teacher was trained on.
            conditioning = dataclasses.replace(spec.conditioning, clip_turns=student.conditioning.clip_turns)
            spec = dataclasses.replace(spec, conditioning=conditioning)

            def bound(
                params: Params,
                batch: Window,
                context: Latents,
                *,
                anchor: jax.Array | int,
                only: jax.Array | None = None,
            ) -> Generator:
                return bind(spec, params, prompt, batch, context, anchor=anchor if has_rays else None, only=only)

            return lambda params: functools.partial(bound, params)

        # Only the student has the release's quirk. A teacher that was trained with rays needs them.
        as_student = binder(student, has_rays=student.conditioning.rays_in_distillation)
        as_client = functools.partial(serving.for_clients, student.generator, prompt=prompt)
        return cls(config, as_student, binder(teacher), binder(critic), as_client if gather_student else dict)

    def generator_gradients(
        self, student: Params, critic: Params, frozen: Frozen, batch: Batch, step: jax.Array
    ) -> tuple[jax.Array, Params]:
        """Returns the DMD loss, and its gradient with respect to the student's weights."""

        def loss(params: Params, forcing: SelfForcing, done: Rollout) -> jax.Array:
            sample = forcing.sample(self.student(frozen.whole_student(params)), done)
            real = self._score(self.teacher(frozen.teacher), forcing.scored)
            fake = self._score(self.critic(frozen.whole_critic(critic)), forcing.scored)
            return losses.dmd_loss(self.config.model.schedule, real, fake, sample, *self._score_noise(forcing.sampled))

        return self._gradients(loss, student, frozen.whole_student(student), batch, step, stream=0)

    def critic_gradients(
        self, critic: Params, student: Params, frozen: Frozen, batch: Batch, step: jax.Array
    ) -> tuple[jax.Array, Params]:
        """Returns the critic's flow-matching loss on the student's samples, and its gradient."""
        student = frozen.whole_student(student)

        def loss(params: Params, forcing: SelfForcing, done: Rollout) -> jax.Array:
            sample = forcing.fixed_sample(self.student(student), done)
            fake = self._score(self.critic(frozen.whole_critic(params)), forcing.scored)
            return losses.critic_loss(self.config.model.schedule, fake, sample, *self._score_noise(forcing.sampled))

        return self._gradients(loss, critic, student, batch, step, stream=1)

    def _score(self, model: Bind, batch: Batch) -> WindowFlow:
        """Returns the teacher or the critic as a function of noisy windows. It reads any memory as in stage 2s."""
        if not isinstance(batch, MemoryWindow):
            return model(as_trained(self.config.model, batch), batch.frames.latents[:, :1], anchor=0).bidirectional
        block = self.config.model.block
        window = jax.vmap(MemoryWindow.joined)(batch)
        clean = window.frames.latents[:, : 1 + block]
        generator = model(window, clean, anchor=window.frames.latents.shape[1] - block)

        def flow(x: Latents, t: Timesteps) -> Latents:
            t = jnp.pad(t, ((0, 0), (block, 0)))
            return generator.bidirectional(jnp.concatenate([clean, x[:, 1:]], 1), t)[:, block:]

        return flow

    def _score_noise(self, sampled: Noise) -> tuple[jax.Array, jax.Array]:
        """Returns the noise and the timesteps [B] at which teacher and critic see the samples."""
        shift = self.config.score_shift or self.config.model.schedule.shift
        return sampled.score_noise, losses.score_timestep(shift, sampled.score_draw)

    def _gradients(
        self, loss: Callable, params: Params, student: Params, batch: Batch, step: jax.Array, *, stream: int
    ) -> tuple[jax.Array, Params]:
        """Rolls the whole `student` out without gradient, and returns the `loss` of that with its gradient."""
        config = self.config
        fixed = self.student(self.for_rollouts(student))
        size, frames, *latent_shape = (batch.window if isinstance(batch, MemoryWindow) else batch).frames.latents.shape
        most_lead = 0 if isinstance(batch, MemoryWindow) else max(frames - config.frames, 0) // config.model.block
        kind = GrowingCache if config.growing_cache else LongSelfForcing if most_lead else SelfForcing

        def gradient(batch: Batch, sampled: Noise) -> tuple[jax.Array, Params]:
            forcing = kind(config.model, batch, sampled)
            return jax.value_and_grad(loss)(params, forcing, forcing.roll_out(fixed))

        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(config.seed), step), stream)
        shape = size, frames - config.model.block * most_lead, *latent_shape
        sampled = self_forcing.draw(
            key, config.model.schedule, shape, random_exit=config.random_exit, most_lead=most_lead
        )
        return mean_over_microbatches(gradient, config.accumulate, batch, constrain(sampled, BATCH))
