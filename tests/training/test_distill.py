"""Distillation on a problem with a known answer: every value of the data is drawn from one Gaussian."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import jobs
from tests.toys import only_latents, toy_model, unconditioned
from wc_jax.diffusion.schedule import Schedule, broadcast_like
from wc_jax.models.kv_cache import KVCache
from wc_jax.training.config import DistillConfig, OptimizerConfig
from wc_jax.training.objectives import distill, self_forcing

SCHEDULE = Schedule(shift=1.0)
SHAPE = (16, 9, 2, 2, 4)


def gaussian(mean, std):
    return {"mean": jnp.array(float(mean)), "log_std": jnp.log(float(std))}


@dataclasses.dataclass
class Gaussian:
    """As a score model, the exact flow of N(mean, std). As a student, a sampler of it at every step."""

    params: dict

    def flow(self, x, t, gain):
        sigma = broadcast_like(SCHEDULE.sigma(t), x)
        mean = self.params["mean"]
        std = jnp.exp(self.params["log_std"])
        spread = jnp.hypot((1 - sigma) * std, sigma)
        return (x - mean - std * gain((1 - sigma) * std / spread) * (x - (1 - sigma) * mean) / spread) / sigma

    def bidirectional(self, x, t):
        return self.flow(x, t, lambda correlation: correlation)

    def cached(self, cache, x, t):
        return self.flow(x, t, lambda _: 1)

    def teacher_forced(self, context, context_t, x, t):
        return self.cached(None, x, t)

    def prefill(self, x, t, spare=0):
        return KVCache((), jnp.array(x.shape[1]))

    def write(self, cache, x, t):
        return cache.replace(length=cache.length + 4)


MODEL = toy_model(SCHEDULE, 0.0)
ZEROS = only_latents(np.zeros(SHAPE, np.float32))
in_both_windows = pytest.mark.parametrize("growing_cache", [True, False], ids=["growing", "sliding"])


def distil(student, teacher, steps, **settings):
    rates = OptimizerConfig(lr=0.04, weight_decay=0, b2=0.9, decay_share=0.5)
    settings = {"model": MODEL, "optimizer": rates, "critic_optimizer": rates} | settings
    config = DistillConfig(stage=4, data="", steps=steps, batch_size=SHAPE[0], frames=SHAPE[1], **settings)
    run = jobs.distil(distill.Distillation(config, *[unconditioned(Gaussian)] * 3), student, teacher, lambda _: ZEROS)
    return run.states[-1], run.metrics


def moments(params):
    draws = self_forcing.draw(jax.random.key(9), SCHEDULE, SHAPE, random_exit=False)
    sample = self_forcing.GrowingCache(MODEL, ZEROS, draws).roll_out(unconditioned(Gaussian)(params)).latents[:, 1:]
    return float(sample.mean()), float(sample.std())


@pytest.mark.slow
@in_both_windows
def test_distillation_moves_a_student_to_the_teachers_distribution(growing_cache):
    assert moments(gaussian(0, 1.5)) == pytest.approx((0, 1.5), abs=0.1)
    state, metrics = distil(gaussian(0, 1.5), teacher=gaussian(1.5, 0.5), steps=800, growing_cache=growing_cache)
    assert moments(state.student.params) == pytest.approx((1.5, 0.5), abs=0.05)
    assert [step for step, row in enumerate(metrics) if "generator_loss" in row] == list(range(0, 800, 5))


def test_the_first_student_update_is_zero_and_the_critic_follows_the_student():
    state, metrics = distil(gaussian(0, 1.5), teacher=gaussian(1.5, 0.5), steps=5)
    assert metrics[0]["generator_grad_norm"] == 0
    assert state.student.params["mean"] == 0
    assert state.critic.params["mean"] < 1.4


class Counting(Gaussian):
    """Draws each block one higher than the last frame before it, so a wrong context shows in what it draws."""

    def towards(self, clean, x, t):
        return (x - clean) / broadcast_like(SCHEDULE.sigma(t), x)

    def prefill(self, x, t, spare=0):
        return KVCache(jnp.pad(x, [(0, 0), (0, spare), *[(0, 0)] * 3]), jnp.array(x.shape[1]))

    def write(self, cache, x, t):
        return KVCache(jax.lax.dynamic_update_slice_in_dim(cache.layers, x, cache.length, 1), cache.length + 4)

    def cached(self, cache, x, t):
        return self.towards(cache.layers[:, cache.length - 1, None] + self.params["mean"], x, t)

    def teacher_forced(self, context, context_t, x, t):
        before = context[:, [0, 0, 0, 0, 0, 4, 4, 4, 4]]
        return self.towards(before + self.params["mean"], x, t).at[:, 0].set(0)


def counting_and_watched(config, seen):
    """The student counts. Each window that the teacher or the critic is shown adds its frames' means to `seen`."""

    class Watching(Gaussian):
        def bidirectional(self, x, t):
            # The callback itself must not compute with JAX, which can deadlock.
            jax.debug.callback(seen.append, x.mean((0, 2, 3, 4)) / (1 - t.mean(0) / 1000))
            return super().bidirectional(x, t)

    return distill.Distillation(config, *map(unconditioned, (Counting, Watching, Watching)))


@in_both_windows
def test_the_student_learns_from_its_own_blocks_as_context_and_not_from_the_recorded_ones(growing_cache):
    seen = []
    config = DistillConfig(
        stage=4, data="", steps=1, batch_size=256, frames=9, model=MODEL, growing_cache=growing_cache
    )
    recorded = np.full((256, 9, 8, 8, 4), -50, np.float32)
    recorded[:, 0] = 3
    dmd = counting_and_watched(config, seen)
    dmd.critic_gradients(gaussian(0, 1), gaussian(1, 1), distill.Frozen({}), only_latents(recorded), 0)
    np.testing.assert_allclose(seen[0], [3, 4, 4, 4, 4, 5, 5, 5, 5], atol=0.05)


@pytest.mark.slow
def test_a_long_rollout_is_scored_on_a_window_that_may_lie_anywhere_in_it():
    seen = []
    settings = {"frames": 9, "lead_frames": 12, "growing_cache": False}
    config = DistillConfig(stage=4, data="", steps=1, batch_size=256, model=MODEL, **settings)
    recorded = np.full((256, 21, 8, 8, 4), -50, np.float32)
    recorded[:, 0] = 3
    dmd = counting_and_watched(config, seen)
    for gradients in (dmd.critic_gradients, dmd.generator_gradients):
        seen.clear()
        at_step = jax.jit(gradients)
        for step in range(16):
            at_step(gaussian(1, 1), gaussian(1, 1), distill.Frozen(gaussian(0, 1)), only_latents(recorded), step)
        jax.effects_barrier()
        leads = [round(float(window[1]) - 4) for window in seen]
        assert set(leads) == {0, 1, 2, 3}
        for lead, window in zip(leads, seen, strict=True):
            np.testing.assert_allclose(window, [3, *[4 + lead] * 4, *[5 + lead] * 4], atol=0.3)
