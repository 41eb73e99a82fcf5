"""Self forcing: the student rolls out without gradients, and its last denoising step is then repeated with them."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float, Int

from wc_jax.arrays import Latents
from wc_jax.client import rollout, window
from wc_jax.client.rollout import Bind, Blocks, Rollout
from wc_jax.data.examples import Batch, MemoryWindow
from wc_jax.diffusion import samplers
from wc_jax.diffusion.schedule import NUM_TRAIN_TIMESTEPS, Schedule
from wc_jax.diffusion.unipc import Flow
from wc_jax.models.spec import ModelConfig
from wc_jax.training.feeding.batches import as_trained
from wc_jax.world.frames import Tree, Window, take


class Noise(NamedTuple):
    """All the random draws of one update of the student or the critic."""

    exit_step: Int[jax.Array, " B"]  # All equal: with sharded weights, every device must make the same calls.
    score_noise: Float[jax.Array, "B F ..."]  # For the sample that the teacher and the critic see.
    score_draw: Int[jax.Array, " B"]  # Integers that choose the teacher's and the critic's timestep.
    keys: Int[jax.Array, "B 2"]  # Each window draws from its own as a client does. `GrowingCache` uses the rest.
    step_noise: Float[jax.Array, "B steps F-1 ..."]  # For each denoising step of the rollout.
    write_noise: Float[jax.Array, "B F-1 ..."]  # For the blocks that the rollout writes to the KV cache.
    context_noise: Float[jax.Array, "B F ..."]  # For the context of the teacher-forced pass.
    lead_blocks: Int[jax.Array, " B"] | None = None  # All equal. `LongSelfForcing` generates so many before the window.


def draw(
    key: jax.Array, schedule: Schedule, shape: tuple[int, ...], *, random_exit: bool = True, most_lead: int = 0
) -> Noise:
    """Returns the draws for windows of `shape` [B, F, H, W, C], which follow up to `most_lead` other blocks.

    Without `random_exit`, the exit step is the last.
    """
    keys = jax.random.split(key, 7)
    steps = len(schedule.steps)
    generated = (shape[0], shape[1] - 1, *shape[2:])
    return Noise(
        exit_step=jnp.full(shape[0], jax.random.randint(keys[0], (), 0, steps) if random_exit else steps - 1),
        step_noise=jax.random.normal(keys[1], (steps, *generated)).swapaxes(0, 1),
        write_noise=jax.random.normal(keys[2], generated),
        context_noise=jax.random.normal(keys[3], shape),
        score_noise=jax.random.normal(keys[4], shape),
        score_draw=jax.random.randint(keys[5], shape[:1], 0, NUM_TRAIN_TIMESTEPS),
        keys=jax.random.key_data(jax.random.split(keys[6], shape[0])),
        lead_blocks=jnp.full(shape[0], jax.random.randint(jax.random.fold_in(keys[0], 0), (), 0, most_lead + 1)),
    )


@dataclasses.dataclass(frozen=True)
class SelfForcing:
    """The rollouts of one batch, which slide their window and read their memory block as clients do."""

    model: ModelConfig
    batch: Batch
    sampled: Noise
    blocks: Blocks | None = None  # The only ones to generate.

    @property
    def scored(self) -> Batch:
        """The windows to which the samples belong."""
        return self.batch

    def _roll_out(self, student: Bind, solve: samplers.BlockSolver, draw: rollout.Draw, **options: bool) -> Rollout:
        batch = self.batch
        if not isinstance(batch, MemoryWindow):
            return rollout.roll_out(self.model, student, solve, batch, draw, blocks=self.blocks, **options)  # type: ignore[arg-type]
        # Such a window lies after any opening blocks. Its memory was chosen for its last block, and is shown to all.
        return rollout.roll_out(
            self.model, student, solve, batch.window, draw, memory=lambda _: (batch.memory, True), opening_blocks=0
        )

    def _draw(self, rule: window.SlidingWindow, number: jax.Array) -> window.Noise:
        keys = jax.random.wrap_key_data(self.sampled.keys)
        return rollout.as_clients_draw(keys, self.sampled.score_noise.shape[2:])(rule, number)

    @property
    def _solver(self) -> samplers.BlockSolver:
        return functools.partial(samplers.sample_distilled, self.model.schedule, exit_step=self.sampled.exit_step[0])

    @property
    def _exit_timestep(self) -> jax.Array:
        return jnp.asarray(self.model.schedule.step_timesteps)[self.sampled.exit_step[0]]

    def roll_out(self, student: Bind) -> Rollout:
        """Generates the windows from their frame 0, and denoises each block up to the exit step."""
        return self._roll_out(student, self._solver, self._draw)

    def sample(self, student: Bind, done: Rollout) -> Latents:
        """Repeats the exit step of `done` with a gradient, which also reaches the context's keys and values."""
        schedule = self.model.schedule
        block = self.model.block

        def draw(rule: window.SlidingWindow, number: jax.Array) -> window.Noise:
            inputs = jax.lax.dynamic_slice_in_dim(done.inputs, 1 + block * number, block, 1)
            return self._draw(rule, number)._replace(steps=inputs[:, None])

        def exit_step(flow: Flow, inputs: jax.Array) -> tuple[Latents, Latents]:
            (x,) = inputs
            t = self._exit_timestep
            return schedule.predict_x0(x, flow(x, schedule.model_timestep(t)), t), x

        return self._roll_out(student, exit_step, draw, keeps_cache=False).latents

    def fixed_sample(self, student: Bind, done: Rollout) -> Latents:
        """Returns `sample` where no gradient is needed."""
        return done.latents


class LongSelfForcing(SelfForcing):
    """Self forcing past the teacher's window, as in Self-Forcing++, so that the loss sees how a rollout drifts.

    The student first generates a random number of blocks in all its steps. The samples are frame 0 and the next blocks.
    """

    batch: Window

    @property
    def _window(self) -> Blocks:
        assert self.sampled.lead_blocks is not None
        return Blocks(self.sampled.lead_blocks[0], (self.sampled.score_noise.shape[1] - 1) // self.model.block)

    def _cut(self, frames: Tree) -> Tree:
        """Returns frame 0 and the window, of arrays that begin with [B, F]."""
        index = jnp.arange(self.sampled.score_noise.shape[1]).at[1:].add(self.model.block * self._window.first)
        return take(frames, (slice(None), index))

    def _after(self, done: Rollout) -> SelfForcing:
        batch = self.batch.replace(frames=self.batch.frames.replace(latents=done.latents))
        return SelfForcing(self.model, batch, self.sampled, self._window)

    @property
    def scored(self) -> Batch:
        return self.batch.replace(frames=self._cut(self.batch.frames))

    def roll_out(self, student: Bind) -> Rollout:
        solve = functools.partial(samplers.sample_distilled, self.model.schedule)
        lead = Blocks(0, self._window.first)
        done = rollout.roll_out(self.model, student, solve, self.batch, self._draw, blocks=lead)
        return self._after(done).roll_out(student)

    def sample(self, student: Bind, done: Rollout) -> Latents:
        return self._cut(self._after(done).sample(student, done))

    def fixed_sample(self, student: Bind, done: Rollout) -> Latents:
        return self._cut(done.latents)


class GrowingCache(SelfForcing):
    """The release's self forcing. Every block is an opening one, frame 0 stays clean, and there is no memory.

    The exit step is repeated in one teacher-forced pass, whose context has other noise than the rollout's had.
    """

    def _draw(self, rule: window.SlidingWindow, number: jax.Array) -> window.Noise:
        steps = jax.lax.dynamic_slice_in_dim(self.sampled.step_noise, self.model.block * number, self.model.block, 2)
        return window.Noise(steps, first=None, memory=None, recent=self.sampled.write_noise[:, : rule.room])

    def roll_out(self, student: Bind) -> Rollout:
        assert not isinstance(self.batch, MemoryWindow)
        frames = self.sampled.score_noise.shape[1]
        return rollout.roll_out(self.model, student, self._solver, self.batch, self._draw, opening_blocks=frames)

    def sample(self, student: Bind, done: Rollout) -> Latents:
        assert not isinstance(self.batch, MemoryWindow)
        model = self.model
        t = jnp.full(done.inputs.shape[:2], self._exit_timestep).at[:, 0].set(0)
        noise = self.sampled.context_noise
        context, context_t = samplers.as_context(model.schedule, done.latents, noise, model.sampling.context_level)
        generator = student(as_trained(model, self.batch), context[:, : -model.block], anchor=0)
        flow = generator.teacher_forced(context, context_t, done.inputs, model.schedule.model_timestep(t))
        return model.schedule.predict_x0(done.inputs, flow, t)

    fixed_sample = sample
