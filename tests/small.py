"""Small models with random weights, and real inputs from the shipped rounds."""

import dataclasses
import functools

import jax
import numpy as np

from data_pipeline.recordings import Recordings
from wc_jax.cli import presets
from wc_jax.game import DOOM
from wc_jax.spec import ModelSpec
from wc_jax.weights import bundle
from wc_jax.world.frames import Frames, Window, state_cameras, take
from wc_jax.world.table import with_history

LATENT_SHAPE = (3, 4, 6)


def small_spec(stage, **changes):
    """`tiny`, with some of its parts' fields changed: small_spec(3, generator={"remat": True})."""
    parts = {name: dataclasses.replace(part, **changes.get(name, {})) for name, part in vars(presets.TINY).items()}
    return ModelSpec(**parts, stage=stage, game=DOOM, latent_shape=LATENT_SHAPE)


def random_params(spec, seed=0):
    """No weight is zero, so every path of the model matters."""
    rng = np.random.default_rng(seed)

    def draw(path, leaf):
        scale = leaf.shape[-2] ** -0.5 if path[-1].key == "kernel" else 0.3
        return rng.normal(path[-1].key == "scale", scale, leaf.shape).astype(np.float32)

    return jax.tree.map_with_path(draw, spec.param_shapes())


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@functools.cache
def shipped_round():
    return Recordings.open(bundle.locate(bundle.ROUNDS)).find(None)


@functools.cache
def replay(frames, slots=(0, 1, 2, 3)):
    played = shipped_round()
    return played.replay(list(slots), played.stretch(0, frames), (48, 64))


def windows(frames):
    """A batch of the four players' views, with random latents."""
    source = replay(frames)
    players = jax.tree.map(lambda x: np.stack([x] * 4), with_history(DOOM, source.players))
    cameras = np.asarray(state_cameras(DOOM, source.players.states.swapaxes(0, 1)))
    latents = normal(4, frames, *LATENT_SHAPE)
    return Window(source.seats, Frames(latents, source.inputs.controls, cameras, players, source.inputs.visible))


def first_window(frames):
    return take(windows(frames), slice(1))


def assert_close(got, want, tolerance=1e-4):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance), got, want)
