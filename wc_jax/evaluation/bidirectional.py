"""Generates a segment with a bidirectional model, which no client can run, by denoising whole windows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.client.client import Weights
from wc_jax.client.conditions import FieldMode, bind
from wc_jax.client.replay import Replay
from wc_jax.diffusion import samplers
from wc_jax.spec import ModelSpec
from wc_jax.world.frames import Frames, Window, take
from wc_jax.world.table import with_history


@functools.partial(jax.jit, static_argnums=(0, 1))
def _denoised(
    spec: ModelSpec, field: FieldMode, weights: Weights, batch: Window, first: jax.Array, key: jax.Array
) -> jax.Array:
    noise = jax.random.normal(key, (len(first), batch.frames.cameras.shape[1] - 1, *spec.latent_shape))
    batch = batch.replace(frames=batch.frames.replace(latents=first))
    generator = bind(spec, weights.generator, weights.prompt, batch, field=field)
    return samplers.sample_bidirectional(generator, spec.schedule, first, noise, spec.sampling.solver_steps)


def generate_windows(
    spec: ModelSpec, weights: Weights, replay: Replay, *, field: FieldMode, span: int, seed: int
) -> np.ndarray:
    """Returns the latents [N, F, H, W, C] of every view in `replay`.

    Each window is frame 0 and a run of `span` later frames, and sees no other window.
    """
    slots = replay.infos.slot
    total = len(replay.players.weapons)
    table = (
        jax.device_get(with_history(spec.game, replay.players))
        if spec.conditioning.history_in_training
        else replay.players
    )
    cameras = np.asarray(table.states[:, slots].camera(spec.game)).swapaxes(0, 1)
    players = jax.tree.map(lambda x: np.broadcast_to(x, (len(slots), *x.shape)), table.replace(path=None))
    frames = Frames(None, replay.inputs.controls, cameras, players, replay.inputs.visible)
    latents = np.repeat(replay.first_latents, total, 1)
    for start in (min(start, total - span) for start in range(1, total, span)):
        batch = Window(replay.infos, take(frames, np.s_[:, [0, *range(start, start + span)]]))
        key = jax.random.fold_in(jax.random.key(seed), start)
        latents[:, start : start + span] = _denoised(
            spec, field, weights, batch, jnp.asarray(replay.first_latents), key
        )
    return latents
