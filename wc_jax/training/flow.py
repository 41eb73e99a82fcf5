"""Flow matching, the loss of stages 1 to 3."""

import functools

import jax
import jax.numpy as jnp

from wc_jax import geometry
from wc_jax.client.conditions import bind
from wc_jax.models.generator import block_index
from wc_jax.models.layers import Params
from wc_jax.spec import ModelSpec
from wc_jax.training import losses
from wc_jax.training.batches import Metrics, as_trained
from wc_jax.training.config import LossConfig
from wc_jax.training.foreground import foreground_weight, view_angles
from wc_jax.world.frames import Window


def _foreground(spec: ModelSpec, gain: float, window: Window) -> jax.Array:
    players, slot = window.frames.players, window.seat.slot
    yaw, pitch = view_angles(spec.game, players)
    cameras = geometry.camera(players.positions[:, slot], yaw[:, slot], pitch[:, slot], spec.game.eye_height)
    return foreground_weight(spec.game, cameras, players.positions, window.frames.visible, spec.latent_shape[:2], gain)


def window_loss(
    spec: ModelSpec, config: LossConfig, prompt: jax.Array | None, params: Params, batch: Window, key: jax.Array
) -> tuple[jax.Array, Metrics]:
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
    return losses.flow_loss(flow, noise - clean, losses.flow_weight(frame_weight.at[:, 0].set(0), foreground)), {}
