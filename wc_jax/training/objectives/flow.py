"""Flow matching, the loss of stages 1 to 3."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from wc_jax.arrays import Params
from wc_jax.data.examples import Batch, MemoryWindow
from wc_jax.models.conditions import bind
from wc_jax.models.generator import block_index
from wc_jax.models.spec import ModelSpec
from wc_jax.training.config import LossConfig
from wc_jax.training.feeding.batches import Metrics, as_trained
from wc_jax.training.objectives import losses
from wc_jax.training.objectives.foreground import foreground_weight, view_angles
from wc_jax.training.objectives.objective import Objective
from wc_jax.world import geometry
from wc_jax.world.frames import Window


def _foreground(spec: ModelSpec, gain: float, window: Window) -> jax.Array:
    """Returns the foreground weight [F, H, W] of one window, as seen from its own player's cameras."""
    players = window.frames.players
    slot = window.info.slot
    yaw, pitch = view_angles(spec.game, players)
    cameras = geometry.camera(players.states.position[:, slot], yaw[:, slot], pitch[:, slot], spec.game.eye_height)
    return foreground_weight(
        spec.game, cameras, players.states.position, window.frames.visible, grid=spec.latent_shape[:2], gain=gain
    )


class Noise(NamedTuple):
    """All the random draws of a training step. Only stage 3 noises its context."""

    indices: jax.Array  # Indices into the schedule's timesteps: [B, 1], or [B, blocks] if block-causal.
    noise: jax.Array
    context_indices: jax.Array | None = None
    context_noise: jax.Array | None = None


def draw(spec: ModelSpec, config: LossConfig, key: jax.Array, batch: Batch) -> Noise:
    """Returns the timesteps and the noise for a batch."""
    has_memory = isinstance(batch, MemoryWindow)
    size, frames, *latent_shape = (batch.window if isinstance(batch, MemoryWindow) else batch).frames.latents.shape
    shape = size, frames + spec.block if has_memory else frames, *latent_shape
    groups = size, int(block_index(shape[1], spec.block)[-1]) + 1 if spec.block_causal else 1
    index_key, noise_key, context_index_key, context_noise_key = jax.random.split(key, 4)
    views = spec.generator.views  # Joint views share their timestep.
    indices = jnp.tile(losses.draw_indices(index_key, (size // views, groups[1])), (views, 1))
    sampled = Noise(indices, jax.random.normal(noise_key, shape))
    if spec.block_causal and len(allowed := losses.indices_between(spec.schedule, config.context_levels)):
        index = jax.random.choice(context_index_key, allowed, groups)
        return sampled._replace(context_indices=index, context_noise=jax.random.normal(context_noise_key, shape))
    return sampled


def window_loss(
    spec: ModelSpec,
    config: LossConfig,
    prompt: jax.Array | None,
    params: Params,
    batch: Batch,
    sampled: Noise,
) -> tuple[jax.Array, Metrics]:
    """Returns the flow-matching loss of `batch`, and the same value as a metric that is named for its kind of window.

    Stages 1 and 2 denoise a whole window at once. Stage 3 uses teacher forcing: it denoises each block given the
    recorded blocks before it.
    """
    schedule = spec.schedule
    mask = None
    if isinstance(batch, MemoryWindow):
        mask = batch.mask
        batch = jax.vmap(MemoryWindow.joined)(batch)
    else:
        batch = as_trained(spec, batch)
    clean = batch.frames.latents
    frames = clean.shape[1]
    noise = sampled.noise
    scored = 1 if mask is None else frames - spec.block  # The first frame with a loss.
    pinned = 1 if mask is None or spec.block_causal else 1 + spec.block  # The leading frames that stay clean.
    x, t = losses.noise_window(schedule, clean, noise, sampled.indices, pinned=pinned)

    anchor = 0 if mask is None else scored
    if spec.block_causal:
        context = losses.Noised(clean, jnp.zeros_like(t))
        if sampled.context_noise is not None and sampled.context_indices is not None:
            context = losses.noise_window(schedule, clean, sampled.context_noise, sampled.context_indices, pinned=0)
        generator = bind(spec, params, prompt, batch, context.latents[:, : -spec.block], anchor=anchor)
        # No other block sees a noisy one, so those without a loss need not run.
        flow = generator.teacher_forced(*context, x[:, scored:], t[:, scored:])
        flow = jnp.concatenate([jnp.zeros_like(x[:, :scored]), flow], 1)
    else:
        flow = bind(spec, params, prompt, batch, clean[:, :pinned], anchor=anchor).bidirectional(x, t)

    frame_weight = schedule.weight(t) if config.timestep_weight else jnp.ones_like(t)
    foreground = jax.vmap(functools.partial(_foreground, spec, config.foreground_gain))(batch)
    weight = losses.flow_weight(frame_weight.at[:, :pinned].set(0), foreground)
    if mask is not None:
        weight *= losses.target_weight(mask, spec.generator.patch, frames)
    loss = losses.flow_loss(flow, noise - clean, weight)
    return loss, {"ordinary_loss" if mask is None else "memory_loss": loss}


def objective(spec: ModelSpec, config: LossConfig, prompt: jax.Array | None) -> Objective:
    """Returns the flow-matching objective of the model that `spec` describes."""
    return Objective(functools.partial(draw, spec, config), functools.partial(window_loss, spec, config, prompt))
