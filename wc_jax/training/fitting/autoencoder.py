"""Fits the patch autoencoder: a weighted PCA gives its linear part, and its refiner then trains for a few minutes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange

from wc_jax.arrays import Params
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.autoencoders.patches import PatchAutoencoder, patchify
from wc_jax.world.frames import take

_COLOUR_POWER = -0.375  # The power of the RGB covariance. A plain PCA spends nothing on the teams' colours.
_PLAYER_WEIGHT = 11.0  # The weight in the PCA of a patch that shows a player.
_LATENT_NOISE = 0.15  # The most noise that the refiner trains on, since generated latents are never exact.
_BATCH = 8
_ENCODED = 100  # Clips that are encoded at once.
_LINEAR_STRIDE = 3  # The principal components need only every third clip.


def _colour_metric(clips: np.ndarray) -> np.ndarray:
    """Returns a [3, 3] matrix that partly whitens RGB, so that errors of hue count more."""
    variances, axes = np.linalg.eigh(np.cov(clips[:, -1, ::4, ::4].reshape(-1, 3).T / 255) + 1e-6 * np.eye(3))
    return axes * (variances / variances.max()) ** _COLOUR_POWER @ axes.T


def _fit_linear(config: PatchAutoencoder, clips: np.ndarray, players: np.ndarray, colour: np.ndarray) -> Params:
    """Returns the mean, encoder and decoder of a PCA of the patches, in which those with a player weigh more."""
    patches = patchify(clips[:, 1:], config.patch)
    patches = patches.reshape(-1, patches.shape[-1]) / np.float32(255)
    shows_player = patchify(players[..., None], config.patch).any(-1).ravel()
    weight = np.where(shows_player, _PLAYER_WEIGHT, 1).astype(np.float32)
    mean = patches.mean(0)
    patches -= mean
    metric = np.kron(np.eye(len(mean) // 3), colour)
    basis = np.linalg.eigh(metric @ ((patches.T * weight) @ patches) @ metric)[1][:, : -config.channels - 1 : -1]
    spread = (patches @ (metric @ basis).astype(np.float32)).std(0) + 1e-6
    # Only partly whitened, so that the generator's loss still favours the components that carry the image.
    scale = spread**0.25 * np.sqrt(np.mean(spread**1.5))
    linear = {"mean": mean, "encoder": metric @ basis / scale, "decoder": (np.linalg.solve(metric, basis) * scale).T}
    return {name: jnp.asarray(value, jnp.float32) for name, value in linear.items()}


class Examples(NamedTuple):
    """What a refiner trains on: latents, and the video frames that the last of them should give."""

    latents: np.ndarray  # [N, 2, H, W, C]: a latent frame, after the one before it
    frames: np.ndarray  # uint8 [N, V, height, width, 3]
    players: np.ndarray  # [N, V, height, width]: the pixels that lie in a player's box


def train_refiner(autoencoder: Autoencoder, examples: Examples, steps: int, *, noise: float = 0.0) -> Autoencoder:
    """Returns `autoencoder` after `steps` more updates of its refiner, on latents with up to that much `noise`.

    The latent space stays as it is. Players' pixels count double.
    """
    config = autoencoder.config
    assert isinstance(config, PatchAutoencoder)
    colour = _colour_metric(examples.frames)
    optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 20, steps + 1), b2=0.99)

    def loss(params: Params, batch: Examples, key: jax.Array) -> jax.Array:
        sigma = noise * jnp.linspace(0, 1, _BATCH)[:, None, None, None, None]
        latents = batch.latents + sigma * jax.random.normal(key, batch.latents.shape)
        frames = config.linear_frames(autoencoder.params, latents)
        error = (config.refine(params, frames[:, 1], frames[:, 0, -1]) - batch.frames / 255) @ colour
        return jnp.mean((1 + batch.players[..., None]) * jnp.sqrt(jnp.square(error) + 0.05**2))

    @jax.jit
    def update(params: Params, state: optax.OptState, batch: Examples, step: int) -> tuple[Params, optax.OptState]:
        updates, state = optimizer.update(jax.grad(loss)(params, batch, jax.random.key(step)), state)
        return optax.apply_updates(params, updates), state

    params = autoencoder.params["refiner"]
    state = optimizer.init(params)
    rng = np.random.default_rng(0)
    for step in trange(steps, desc="Fitting the decoder", unit="step"):
        batch = take(examples, rng.integers(len(examples.latents), size=_BATCH))
        params, state = jax.block_until_ready(update(params, state, batch, step))
    return autoencoder.replace(params=autoencoder.params | {"refiner": params})


def fit(config: PatchAutoencoder, clips: np.ndarray, players: np.ndarray, steps: int) -> Autoencoder:
    """Returns an autoencoder that is fitted to `clips`, with `steps` updates of its refiner.

    `clips` is uint8 [N, 1 + V, height, width, 3]: one video frame, and then the V of a latent frame.
    `players` [N, V, height, width] marks the pixels of those V that lie in a player's box.
    """
    linear = _fit_linear(config, clips[::_LINEAR_STRIDE], players[::_LINEAR_STRIDE], _colour_metric(clips))
    example = jnp.zeros((1, *clips.shape[1:]))
    refiner = jax.jit(config.refiner.init)(jax.random.key(0), example[:, 1:], example[:, 0])["params"]
    untrained = Autoencoder(config, linear | {"refiner": refiner})
    latents = [untrained.encode(clips[first : first + _ENCODED]) for first in range(0, len(clips), _ENCODED)]
    examples = Examples(np.concatenate(latents), clips[:, 1:], players)
    return train_refiner(untrained, examples, steps, noise=_LATENT_NOISE)


def scaled(autoencoder: Autoencoder, factor: float) -> Autoencoder:
    """Returns the same autoencoder with latents that are `factor` times as large, and so less hidden by noise."""
    params = autoencoder.params
    linear = {"encoder": params["encoder"] * factor, "decoder": params["decoder"] / factor}
    return autoencoder.replace(params=params | linear)
