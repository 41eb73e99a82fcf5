"""The generator's three modes on a small model, for comparing attention kernels."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.arrays import Array, Params
from wc_jax.models.extensions.config import GeneratorConfig
from wc_jax.models.generator import Generator, init_params
from wc_jax.models.inputs import Conditions
from wc_jax.models.serving import for_clients
from wc_jax.parallel import attention

FUSED: dict[str, attention.Kernel] = {"gpu": "cudnn", "tpu": "splash"}
_BARE = GeneratorConfig(control_hidden=0, signal_hidden=0, ray_hidden=0, injector_hidden=0, from_scratch=True)
_CONFIG = dataclasses.replace(
    _BARE, dim=128, heads=1, ffn_dim=16, layers=1, patch=1, freq_dim=8, text_len=6, text_dim=4
)


def _cached(generator: Generator, x: jax.Array, t: jax.Array) -> jax.Array:
    return generator.cached(generator.prefill(x[:, :5], t[:, :5], spare=4), x[:, 5:], t[:, 5:])


MODES: dict[str, Callable] = {
    "bidirectional": Generator.bidirectional,
    "teacher-forced": lambda generator, x, t: generator.teacher_forced(x[::-1], t, x[:, 1:], t[:, 1:]),
    "cached": _cached,
    "a client's": _cached,
}


def results(
    mode: str, kernel: attention.Kernel, dtype: Literal["float32", "bfloat16"], grid: tuple[int, int] = (9, 13)
) -> tuple[jax.Array, ...]:
    """Returns the flow of one of `MODES`, and unless it is a client's, the gradients of its latents and its layers.

    With 117 tokens in a frame, no length is a multiple of 128, and the longest spans two of splash's blocks.
    """
    config = dataclasses.replace(_CONFIG, dtype=dtype)
    rng = np.random.default_rng(0)
    x: Array = rng.normal(size=(2, 9, *grid, 4)).astype(np.float32)
    t = np.full((2, 9), 500.0)
    absent: list = [None] * 6
    given = Conditions(*absent).replace(prompt=rng.normal(size=(1, 6, 4)).astype(np.float32))

    def draw(path: tuple, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        spread = leaf.shape[-2] ** -0.5 if leaf.ndim > 1 else 0.1
        return rng.normal(path[-1].key == "scale", spread, leaf.shape).astype(np.float32)

    def loss(params: Params, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        flow = MODES[mode](Generator.bind(config, 0, params, given), x, t)
        return jnp.square(flow).sum(), flow

    params = jax.tree.map_with_path(draw, jax.eval_shape(lambda: init_params(config, 0, jax.random.key(0), x, given)))
    with attention.using(kernel):
        if mode == "a client's":
            return jax.jit(loss)(for_clients(config, params, given.prompt), x)[1:]
        (weights, latents), flow = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, x)
    return flow, latents, jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(weights["blocks"])])


def worst_error(got: tuple[jax.Array, ...], want: tuple[jax.Array, ...]) -> float:
    """Returns the largest relative error among `results`."""
    return max(float(jnp.linalg.norm(a - b) / jnp.linalg.norm(b)) for a, b in zip(got, want, strict=True))
