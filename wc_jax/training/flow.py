"""Flow matching: the one loop of stages 1 to 3."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding

from wc_jax import geometry
from wc_jax.client.conditions import bind
from wc_jax.models.generator import block_index
from wc_jax.models.layers import Params
from wc_jax.parallel.mesh import BATCH, shardings
from wc_jax.spec import ModelSpec
from wc_jax.training import losses
from wc_jax.training.batches import BatchSource, Metrics, as_trained
from wc_jax.training.config import FlowConfig, LossConfig
from wc_jax.training.foreground import foreground_weight, view_angles
from wc_jax.training.optimizer import Learner, make_optimizer
from wc_jax.world.frames import Window


def _foreground(spec: ModelSpec, gain: float, window: Window) -> jax.Array:
    players, slot = window.frames.players, window.seat.slot
    yaw, pitch = view_angles(spec.game, players)
    cameras = geometry.camera(players.positions[:, slot], yaw[:, slot], pitch[:, slot], spec.game.eye_height)
    return foreground_weight(spec.game, cameras, players.positions, window.frames.visible, spec.latent_shape[:2], gain)


def window_loss(
    spec: ModelSpec, config: LossConfig, params: Params, prompt: jax.Array | None, batch: Window, key: jax.Array
) -> jax.Array:
    """Stages 1 and 2 denoise a window at once. Stage 3 denoises each block given the recorded blocks before it."""
    batch, schedule = as_trained(spec, batch), spec.schedule
    clean = batch.frames.latents
    size, frames = clean.shape[:2]
    groups = size, int(block_index(frames)[-1]) + 1 if spec.block_causal else 1
    index_key, noise_key, context_index_key, context_noise_key = jax.random.split(key, 4)
    noise = jax.random.normal(noise_key, clean.shape)
    x, t = losses.noise_window(schedule, clean, noise, losses.draw_indices(index_key, groups), pinned=1)

    generator = bind(spec, params, prompt, batch)
    if spec.block_causal:
        context = losses.Noised(clean, jnp.zeros_like(t))
        if len(entries := losses.entries_between(schedule, config.context_levels)):
            index = jax.random.choice(context_index_key, entries, groups)
            context = losses.noise_window(schedule, clean, jax.random.normal(context_noise_key, clean.shape), index, 0)
        # Frame 0 has no loss, and no other noisy frame sees it.
        flow = generator.teacher_forced(*context, x[:, 1:], t[:, 1:])
        flow = jnp.concatenate([jnp.zeros_like(flow[:, :1]), flow], 1)
    else:
        flow = generator.bidirectional(x, t)

    frame_weight = schedule.weight(t) if config.timestep_weight else jnp.ones_like(t)
    foreground = jax.vmap(functools.partial(_foreground, spec, config.foreground_gain))(batch)
    return losses.flow_loss(flow, noise - clean, losses.flow_weight(frame_weight.at[:, 0].set(0), foreground))


def initial_state(config: FlowConfig, params: Params) -> Learner:
    return Learner.create(params, make_optimizer(config.optimizer, config.steps), config.ema)


def train_step(
    spec: ModelSpec, config: FlowConfig, state: Learner, prompt: jax.Array | None, batch: Window, step: jax.Array
) -> tuple[Learner, Metrics]:
    key = jax.random.fold_in(jax.random.key(config.seed), step)
    loss, grads = jax.value_and_grad(window_loss, argnums=2)(spec, config.loss, state.params, prompt, batch, key)
    state = state.update(make_optimizer(config.optimizer, config.steps), grads).average(config.ema, step)
    return state, {"loss": loss, "grad_norm": optax.tree.norm(grads)}


def train(
    spec: ModelSpec,
    config: FlowConfig,
    mesh: Mesh,
    state: Learner,
    prompt: jax.Array | None,
    batches: BatchSource,
    start: int = 0,
) -> Iterator[tuple[Learner, Metrics]]:
    """Yields the state after each step from `start` on. The next step reuses its memory."""
    pure_step = functools.partial(train_step, spec, config)
    update = jax.jit(pure_step, donate_argnums=0, out_shardings=(shardings(state, mesh), None))
    for step, batch in zip(range(start, config.steps), batches(start), strict=False):
        with jax.set_mesh(mesh):
            state, metrics = update(state, prompt, jax.device_put(batch, NamedSharding(mesh, BATCH)), step)
        yield state, metrics
