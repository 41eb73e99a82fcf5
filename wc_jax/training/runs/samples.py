"""Generates and decodes held-out windows during training. All runs get the same windows and the same noise."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from wc_jax.arrays import Latents, Params
from wc_jax.client.denoising import block_solver
from wc_jax.client.rollout import as_clients_draw, roll_out
from wc_jax.diffusion import samplers
from wc_jax.models import serving
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.conditions import bind
from wc_jax.models.spec import ModelSpec
from wc_jax.parallel.mesh import BATCH, constrain, per_device
from wc_jax.parallel.pod import Pod
from wc_jax.system.files import atomic_write
from wc_jax.system.video import write_rows
from wc_jax.training.config import StageConfig
from wc_jax.training.feeding.batches import Batches, as_trained, map_microbatches, validation_key
from wc_jax.training.runs.run import Run
from wc_jax.world.frames import Window, take

_SHOWN = 4  # Windows in a sample video.

Generate = Callable[[Window, int], Latents]
"""A model with its weights. It takes a held-out batch and its number, and generates all that follows frame 0."""


def sample_windows(
    spec: ModelSpec, params: Params, prompt: jax.Array | None, batch: Window, keys: jax.Array, *, most_frames: int = 0
) -> Latents:
    """Generates the batch's latents from their frame 0. A block-causal model does so as clients with `keys` would.

    A bidirectional one denoises up to `most_frames` frames together, of which frame 0 is always one.
    """
    bound = functools.partial(bind, spec, params, prompt)
    keys = jax.random.wrap_key_data(keys)
    if spec.block_causal:
        return roll_out(spec, bound, block_solver(spec), batch, as_clients_draw(keys, spec.latent_shape)).latents
    first = batch.frames.latents[:, :1]
    total = batch.frames.latents.shape[1]
    span = min(most_frames or total, total) - 1
    noise = jax.vmap(lambda key: jax.random.normal(key, (total - 1, *spec.latent_shape)))(keys)
    batch = as_trained(spec, batch) if span == total - 1 else batch  # Only consecutive frames can do without a history.

    def denoise(latents: Latents, start: jax.Array) -> tuple[Latents, None]:
        frames = start + jnp.arange(span)
        window = batch.replace(frames=take(batch.frames, np.s_[:, jnp.append(0, frames)]))
        model = bound(window, first).bidirectional
        made = samplers.sample_bidirectional(model, spec.schedule, first, noise[:, frames - 1], spec.denoising_steps)
        return jax.lax.dynamic_update_slice_in_dim(latents, made, start, 1), None

    starts = jnp.minimum(jnp.arange(1, total, span), total - span)
    return jax.lax.scan(denoise, batch.frames.latents, starts)[0]


def generator(
    config: StageConfig,
    spec: ModelSpec,
    pod: Pod,
    prompt: jax.Array | None,
    *,
    gather: bool = False,
    most_frames: int = 0,
) -> Callable[[Params], Generate]:
    """Returns `sample_windows` on the whole mesh. With `gather`, each device holds the model as a client does."""

    def rollout(params: Params, batch: Window, number: jax.Array) -> jax.Array:
        keys = jax.random.key_data(jax.random.split(validation_key(number), len(batch.frames.latents)))
        weights = serving.for_clients(spec.generator, params, prompt) if gather else params
        sample = functools.partial(sample_windows, spec, weights, prompt, most_frames=most_frames)
        return map_microbatches(sample, config.accumulate, batch, constrain(keys, BATCH))

    rollout.__name__ = "rollout" if spec.stage == config.stage else "teacher's samples"
    program = pod.jit(rollout, BATCH)
    return lambda params: functools.partial(program, params)


def _decode(autoencoder: Autoencoder, latents: jax.Array) -> jax.Array:
    """Decodes `latents` to videos. Each device decodes its own windows, one after another."""

    def decode_own(autoencoder: Autoencoder, own: jax.Array) -> jax.Array:
        return jax.lax.map(lambda window: autoencoder.decode(window[None])[0][0], own)

    return per_device(decode_own, BATCH, (P(), BATCH))(autoencoder, latents)


def _pick_window(videos: jax.Array, index: jax.Array) -> jax.Array:
    """Returns `videos[index]`. Indexing would have every device gather all the videos first."""
    chosen = jnp.arange(len(videos)) == index
    return jnp.where(chosen[:, None, None, None, None], videos, 0).max(0)


class Viewer:
    """Turns the latents of `held_out` batches into videos."""

    def __init__(self, pod: Pod, autoencoder: Autoencoder, held_out: Batches) -> None:
        self.held_out = held_out
        self._pod = pod
        self._autoencoder = autoencoder
        self._decode = pod.jit(_decode, BATCH)
        self._pick = pod.jit(_pick_window)

    def decode(self, *latents: Latents) -> list[jax.Array]:
        """Returns the videos of each batch of `latents`. The autoencoder is on the devices only meanwhile."""
        autoencoder = self._pod.place(self._autoencoder, P())
        return [self._decode(autoencoder, batch) for batch in latents]

    def first_few(self, generate: Generate | None = None, number: int = 0) -> list[np.ndarray]:
        """Returns the first few videos of a held-out batch, as they are generated or else as they were recorded."""
        batch = self.held_out[number]
        (videos,) = self.decode(generate(batch, number) if generate else batch.frames.latents)
        return self._pod.fetch([self._pick(videos, index) for index in range(min(_SHOWN, videos.shape[0]))])

    def write_video(self, run: Run, spec: ModelSpec, step: int, generate: Generate) -> None:
        """Writes the first few windows side by side into the run's folder, recorded above and generated below."""
        caption = f"Generated in {spec.denoising_steps} denoising step(s), after {step:,} steps of stage {spec.stage}"
        rows = {"Recorded, and autoencoded": self.first_few(), caption: self.first_few(generate)}
        if run.folder_to_write:
            with atomic_write(run.folder_to_write / "samples" / f"step_{step:06d}.mp4") as draft:
                write_rows(draft, spec.game.fps, rows)
