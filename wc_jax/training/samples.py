"""Sample videos during training: recorded windows above, and the model's version of them below."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.client.block import block_solver
from wc_jax.client.conditions import bind
from wc_jax.diffusion import samplers
from wc_jax.files import staged
from wc_jax.models.autoencoder import Autoencoder
from wc_jax.models.layers import Params
from wc_jax.spec import ModelSpec
from wc_jax.training.batches import as_trained
from wc_jax.video import write_rows
from wc_jax.world.frames import Window


@functools.partial(jax.jit, static_argnums=0)
def sample_windows(spec: ModelSpec, params: Params, prompt: jax.Array | None, batch: Window) -> jax.Array:
    """Generates the batch's latents from their frame 0, always from the same noise."""
    generator, schedule = bind(spec, params, prompt, as_trained(spec, batch)), spec.schedule
    first, rest = jnp.split(batch.frames.latents, [1], 1)
    noise = jax.random.normal(jax.random.key(0), (len(schedule.steps) + 1, *rest.shape))
    if spec.block_causal:
        level = spec.sampling.context_level
        start = samplers.as_context(schedule, first, noise[-1, :, -1:], level)
        rest, _ = samplers.rollout(generator, schedule, block_solver(spec), start, noise[:-1], noise[-1], level)
    else:
        rest = samplers.whole_window(generator, schedule, first, noise[0], spec.sampling.solver_steps)
    return jnp.concatenate([first, rest], 1)


def write_comparison(path: Path, autoencoder: Autoencoder, fps: float, *rows: jax.Array) -> None:
    """Decodes batches of latents into a video with a row for each batch and a column for each window."""
    with staged(path) as draft:
        write_rows(draft, fps, [np.asarray(autoencoder.decode(row)[0]) for row in rows])
