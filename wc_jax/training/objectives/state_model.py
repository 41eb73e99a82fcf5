"""The loss of the state model and the depth head. The authors publish none, so this recipe is ours."""

import functools
import math

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

from wc_jax.arrays import Params
from wc_jax.data.examples import DepthWindow
from wc_jax.models.state.spec import StateSpec
from wc_jax.models.state.state_model import MOVE_UNIT
from wc_jax.parallel.mesh import constrain
from wc_jax.training.config import StateRunConfig
from wc_jax.training.feeding.batches import Metrics
from wc_jax.training.objectives.objective import Objective
from wc_jax.world.frames import Window

_HUBER = 0.1
_DRIFT_FRAMES = 4  # The errors of this many moves are also summed, so that they do not all lean one way.
_MOTION_WEIGHT = 10.0  # Brings a Huber loss with so small a threshold to the scale of the cross-entropies.


def _position_losses(spec: StateSpec, params: Params, latents: jax.Array, window: Window) -> Metrics:
    """Returns the state model's losses on one window: of the player's motion, and of its place on the map."""
    players = window.frames.players
    info = window.info
    feet = players.states.position[:, info.slot]
    alive = players.states.alive[:, info.slot]
    cell, sub_cell, offset, listed = spec.cells.encode(info.map_id, feet)
    estimate, _ = spec.read(params, latents, window.frames.controls.state_input, info.map_id, address=(cell, sub_cell))
    slip = (estimate.move[1:] - jnp.diff(feet, axis=0)) / MOVE_UNIT * alive[1:, None]
    drift = slip.reshape(-1, math.gcd(len(slip), _DRIFT_FRAMES), 3).sum(1)
    motion = optax.huber_loss(slip, delta=_HUBER).mean() + 0.1 * optax.huber_loss(drift, delta=_HUBER).mean()
    place = (
        optax.softmax_cross_entropy_with_integer_labels(estimate.cell_logits, cell)
        + optax.softmax_cross_entropy_with_integer_labels(estimate.sub_cell_logits, sub_cell)
        + optax.huber_loss((estimate.offset - offset) / spec.cells.offset_bound, delta=_HUBER).mean(-1)
    )
    return {
        "motion_loss": _MOTION_WEIGHT * motion,
        "place_loss": jnp.where(alive & listed, place, 0).mean(),
        "cell_accuracy": (estimate.cell_logits.argmax(-1) == cell).mean(),
    }


def _depth_losses(spec: StateSpec, params: Params, latents: jax.Array, depth: jax.Array) -> Metrics:
    """Returns the L1 loss of log depth and of its image gradients, and the fraction within a factor of 1.25."""
    error = spec.log_depth(params, latents) - jnp.log(depth)
    edges = sum(jnp.abs(jnp.diff(error, axis=axis)).mean() for axis in (-2, -1))
    return {"depth_loss": jnp.abs(error).mean() + edges / 2, "depth_accuracy": (jnp.abs(error) < math.log(1.25)).mean()}


def _draw(config: StateRunConfig, key: jax.Array, batch: DepthWindow) -> tuple[jax.Array, jax.Array]:
    """Returns each window's sigma and noise. Half are noised, because in play the networks read generated latents."""
    shape = batch.window.frames.latents.shape
    sigma_key, noise_key = jax.random.split(key)
    sigma = config.latent_noise * jnp.maximum(jax.random.uniform(sigma_key, (shape[0], 1, 1, 1, 1), minval=-1), 0)
    return sigma, jax.random.normal(noise_key, shape)


def _loss(
    spec: StateSpec, config: StateRunConfig, params: Params, batch: DepthWindow, sampled: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, Metrics]:
    params = constrain(params, P())  # Or else the compiler gathers every sample's activations, which are larger.
    sigma, noise = sampled
    latents = (1 - sigma) * batch.window.frames.latents + sigma * noise
    metrics = jax.vmap(lambda x, window: _position_losses(spec, params, x, window))(latents, batch.window)
    end = slice(-config.depth_frames, None)
    metrics |= jax.vmap(lambda x, depth: _depth_losses(spec, params, x[end], depth[end]))(latents, batch.depth)
    metrics = jax.tree.map(jnp.mean, metrics)
    return metrics["motion_loss"] + metrics["place_loss"] + metrics["depth_loss"], metrics


def objective(spec: StateSpec, config: StateRunConfig) -> Objective:
    """Returns the joint objective of the two networks, which train on the same windows and share no weights."""
    return Objective(functools.partial(_draw, config), functools.partial(_loss, spec, config))
