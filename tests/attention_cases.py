"""The generator's three modes on a small model, for comparing attention kernels. Only JAX and Flax are needed."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.models.extensions.config import GeneratorConfig
from wc_jax.models.generator import Generator, init_params
from wc_jax.models.inputs import Conditions
from wc_jax.parallel import attention

CONFIG = GeneratorConfig(
    dim=128, heads=1, ffn_dim=16, layers=1, patch=1, freq_dim=8, text_len=6, text_dim=4, injector_block=0
)
CONFIG = dataclasses.replace(
    CONFIG, control_hidden=0, signal_hidden=0, ray_hidden=0, injector_hidden=0, from_scratch=True
)
MODES = {
    "bidirectional": lambda generator, x, t: generator.bidirectional(x, t),
    "teacher-forced": lambda generator, x, t: generator.teacher_forced(x[::-1], t, x[:, 1:], t[:, 1:]),
    "cached": lambda generator, x, t: generator.cached(
        generator.prefill(x[:, :1], t[:, :1], spare=4), x[:, 1:5], t[:, 1:5]
    ),
}


def flow_and_gradients(mode, kernel, dtype, grid=(9, 13)):
    """With 117 tokens in a frame, no length is a multiple of 128, and the longest spans two of splash's blocks."""
    config = dataclasses.replace(CONFIG, dtype=dtype)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 9, *grid, 4)).astype(np.float32)
    t = np.full((2, 9), 500.0)
    given = Conditions(*[None] * 6, prompt=rng.normal(size=(1, 6, 4)).astype(np.float32))
    shapes = jax.eval_shape(lambda: init_params(config, 0, jax.random.key(0), x, given))

    def draw(path, leaf):
        return np.float32(
            rng.normal(path[-1].key == "scale", leaf.shape[-2] ** -0.5 if leaf.ndim > 1 else 0.1, leaf.shape)
        )

    def loss(params, x):
        flow = MODES[mode](Generator.bind(config, 0, params, given), x, t)
        return jnp.square(flow).sum(), flow

    with attention.using(kernel):
        (weights, latents), flow = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(
            jax.tree.map_with_path(draw, shapes), x
        )
    return flow, latents, jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(weights["blocks"])])


def worst_error(got, want):
    return max(float(jnp.linalg.norm(a - b) / jnp.linalg.norm(b)) for a, b in zip(got, want, strict=True))
