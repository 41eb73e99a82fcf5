"""Rolls out held-out windows during training, for scores and sample videos. All runs get the same windows and noise."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from wc_jax.arrays import Latents, Params
from wc_jax.client.denoising import block_solver
from wc_jax.client.rollout import as_clients_draw, roll_out
from wc_jax.diffusion import samplers
from wc_jax.evaluation import pictures
from wc_jax.evaluation.texture import texture_features
from wc_jax.models import serving
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.conditions import bind
from wc_jax.models.spec import ModelSpec
from wc_jax.parallel.mesh import BATCH, constrain, per_device
from wc_jax.parallel.pod import Pod
from wc_jax.system.files import atomic_write
from wc_jax.system.video import write_rows
from wc_jax.training.config import StageConfig
from wc_jax.training.feeding.batches import Batches, Metrics, as_trained, map_microbatches, validation_key
from wc_jax.training.runs.run import Run
from wc_jax.world.frames import Window

_SHOWN = 4  # Windows in a sample video.


def sample_windows(
    spec: ModelSpec, params: Params, prompt: jax.Array | None, batch: Window, keys: jax.Array
) -> Latents:
    """Generates the batch's latents from their frame 0. A block-causal model does so as clients with `keys` would."""
    bound = functools.partial(bind, spec, params, prompt)
    keys = jax.random.wrap_key_data(keys)
    if spec.block_causal:
        return roll_out(spec, bound, block_solver(spec), batch, as_clients_draw(keys, spec.latent_shape)).latents
    first = batch.frames.latents[:, :1]
    noise = jax.vmap(lambda key: jax.random.normal(key, batch.frames.latents[0, 1:].shape))(keys)
    model = bound(as_trained(spec, batch), first).bidirectional
    rest = samplers.sample_bidirectional(model, spec.schedule, first, noise, spec.sampling.solver_steps)
    return jnp.concatenate([first, rest], 1)


def _decode(autoencoder: Autoencoder, latents: jax.Array) -> jax.Array:
    """Decodes `latents` to videos. Each device decodes its own windows, one after another."""

    def decode_own(autoencoder: Autoencoder, own: jax.Array) -> jax.Array:
        return jax.lax.map(lambda window: autoencoder.decode(window[None])[0][0], own)

    return per_device(decode_own, BATCH, (P(), BATCH))(autoencoder, latents)


def _compare_videos(generated: jax.Array, recorded: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns both videos' features, and the mean squared error [B, T - 1] of each generated frame."""
    error = jnp.square((generated.astype(jnp.float32) - recorded) / 255)[:, 1:].mean((2, 3, 4))
    features = per_device(texture_features, BATCH)
    return features(generated), features(recorded), error


def _pick_window(videos: jax.Array, index: jax.Array) -> jax.Array:
    """Returns `videos[index]`. Indexing would have every device gather all the videos first."""
    chosen = jnp.arange(len(videos)) == index
    return jnp.where(chosen[:, None, None, None, None], videos, 0).max(0)


class Rollouts:
    """Generates and decodes held-out windows on the whole mesh, each from its first frame and its controls."""

    def __init__(
        self,
        config: StageConfig,
        spec: ModelSpec,
        pod: Pod,
        *,
        held_out: Batches,
        autoencoder: Autoencoder,
        prompt: jax.Array | None,
        gather_weights: bool = False,
    ) -> None:
        """Prepares the programs. With `gather_weights`, each device holds the whole model, as a client does."""

        def rollout(params: Params, batch: Window, number: jax.Array) -> jax.Array:
            keys = jax.random.key_data(jax.random.split(validation_key(number), len(batch.frames.latents)))
            weights = serving.for_clients(spec.generator, params, prompt) if gather_weights else params
            sample = functools.partial(sample_windows, spec, weights, prompt)
            return map_microbatches(sample, config.accumulate, batch, constrain(keys, BATCH))

        self._config = config
        self._spec = spec
        self._pod = pod
        self._held_out = held_out
        self._autoencoder = autoencoder
        self._rollout = pod.jit(rollout, BATCH)
        self._decode = pod.jit(_decode, BATCH)
        self._compare = pod.jit(_compare_videos)
        self._pick = pod.jit(_pick_window)

    def _videos(self, params: Params, number: int) -> tuple[jax.Array, jax.Array]:
        """Returns batch `number` as generated and as recorded. The autoencoder is on the devices only meanwhile."""
        batch = self._held_out[number]
        latents = self._rollout(params, batch, number)
        autoencoder = self._pod.place(self._autoencoder, P())
        return self._decode(autoencoder, latents), self._decode(autoencoder, batch.frames.latents)

    def scores(self, params: Params) -> Metrics:
        """Returns `val_frechet`, which compares the rollouts with the recordings as distributions, and `val_psnr`."""
        batches = [self._pod.fetch(self._compare(*self._videos(params, n))) for n in range(self._config.val_batches)]
        generated, recorded, error = (np.concatenate(parts) for parts in zip(*batches, strict=True))
        width = generated.shape[-1]
        return {
            "val_frechet": pictures.frechet(recorded.reshape(-1, width), generated.reshape(-1, width)),
            "val_psnr": pictures.psnr(error).mean(),
        }

    def write_video(self, run: Run, step: int, params: Params) -> None:
        """Writes the first few windows side by side into the run's folder, recorded above and generated below."""
        generated, recorded = (
            self._pod.fetch([self._pick(videos, index) for index in range(min(_SHOWN, self._config.batch_size))])
            for videos in self._videos(params, 0)
        )
        count = self._spec.denoising_steps
        caption = f"Generated in {count} denoising step(s), after {step:,} steps of stage {self._spec.stage}"
        rows = {"Recorded, and autoencoded": recorded, caption: generated}
        if run.folder_to_write:
            with atomic_write(run.folder_to_write / "samples" / f"step_{step:06d}.mp4") as draft:
                write_rows(draft, self._spec.game.fps, rows)
