"""Generates a segment with a bidirectional model, which no client can run, by denoising whole windows."""

import functools

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from wc_jax.client.client import Weights
from wc_jax.client.mesh_driver import with_weights
from wc_jax.client.replay import Replay
from wc_jax.diffusion import samplers
from wc_jax.models.conditions import FieldMode, bind
from wc_jax.models.spec import ModelSpec
from wc_jax.world.frames import Frames, Window, take
from wc_jax.world.table import with_history


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _denoised(
    spec: ModelSpec, field: FieldMode, mesh: Mesh, weights: Weights, batch: Window, key: jax.Array
) -> jax.Array:
    """Returns the later frames of a `batch` that has only the latents of frame 0."""

    def denoise(weights: Weights, batch: Window, key: jax.Array) -> jax.Array:
        first = batch.frames.latents
        noise = jax.random.normal(key, (len(first), batch.frames.cameras.shape[1] - 1, *spec.latent_shape))
        model = bind(spec, weights.generator, weights.prompt, batch, first, field=field).bidirectional
        return samplers.sample_bidirectional(model, spec.schedule, first, noise, spec.sampling.solver_steps)

    return with_weights(denoise, mesh, (P(), P()), P())(weights, batch, key)


def generate_windows(
    spec: ModelSpec, weights: Weights, replay: Replay, *, mesh: Mesh, field: FieldMode, span: int, seed: int
) -> np.ndarray:
    """Returns the latents [N, F, H, W, C] of every view in `replay`.

    Each window is frame 0 and a run of `span` later frames, and sees no other window. `weights` are on `mesh`.
    """
    slots = replay.infos.slot
    total = len(replay.players.weapons)
    table = jax.device_get(with_history(spec.game, replay.players))
    cameras = np.asarray(table.states[:, slots].camera(spec.game)).swapaxes(0, 1)
    players = jax.tree.map(lambda x: np.broadcast_to(x, (len(slots), *x.shape)), table.without_path())
    frames = Frames(None, replay.inputs.controls, cameras, players, replay.inputs.visible)
    latents = np.repeat(replay.first_latents, total, 1)
    for start in (min(start, total - span) for start in range(1, total, span)):
        chosen = take(frames, np.s_[:, [0, *range(start, start + span)]])
        batch = Window(replay.infos, chosen.replace(latents=replay.first_latents))
        if start == 1 and not spec.conditioning.history_in_training:  # Only consecutive frames can do without it.
            batch = batch.without_history()
        key = jax.random.fold_in(jax.random.key(seed), start)
        latents[:, start : start + span] = _denoised(spec, field, mesh, weights, batch, key)
    return latents
