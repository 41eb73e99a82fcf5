"""The two halves of a block's work, which clients, validation and self forcing share: the prefill and the denoising.

Both take a batch. Its `Shown` has B in front of the window and the timesteps, and one position and anchor for all.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from wc_jax.arrays import Latents
from wc_jax.client.window import Shown
from wc_jax.diffusion import samplers
from wc_jax.diffusion.samplers import BlockSolver
from wc_jax.diffusion.unipc import Flow
from wc_jax.models.generator import Generator
from wc_jax.models.kv_cache import KVCache
from wc_jax.models.spec import ModelSpec


def block_solver(spec: ModelSpec) -> BlockSolver:
    """Returns the few-step sampler for a distilled model, and UniPC for any other."""
    if spec.distilled:
        return functools.partial(samplers.sample_distilled, spec.schedule)
    return functools.partial(samplers.sample_unipc, spec.schedule, steps=spec.sampling.solver_steps)


def context_of(shown: Shown) -> Latents:
    """Returns the latents that the block may read, with any padding after them."""
    return shown.window.frames.latents[:, : shown.timesteps.shape[1]]


def prefill(generator: Generator, shown: Shown, earlier: KVCache | None = None) -> KVCache:
    """Returns the KV cache of the frames before the block.

    A window that only grows may give its `earlier` cache, which lacks at most the last of those blocks.
    """
    context = context_of(shown)
    if earlier is None:
        return generator.prefill(context, shown.timesteps).replace(length=shown.position)
    block = shown.window.frames.latents.shape[1] - context.shape[1]

    def write(_: int, cache: KVCache) -> KVCache:
        lacking = (jax.lax.dynamic_slice_in_dim(x, cache.length, block, 1) for x in (context, shown.timesteps))
        return generator.write(cache, *lacking)

    with jax.named_scope("at_most_once"):  # For the roofline. A conditional would copy the cache.
        return jax.lax.fori_loop(0, (shown.position - earlier.length) // block, write, earlier)


def denoise(
    generator: Generator,
    cache: KVCache,
    solve: BlockSolver,
    noise: jax.Array,
    revise: Callable[[Latents], Generator] | None = None,
) -> tuple[Latents, Latents, KVCache]:
    """Samples the block that follows `cache`, from `noise` [B, steps, K, H, W, C].

    `revise` takes the first step's prediction, and returns the generator of the later steps. The results are the clean
    latents, the last step's input, and the cache, which a loop must carry on so that it is not copied.
    """
    cache = cache.in_place()

    def flow_of(generator: Generator) -> Flow:
        return lambda x, t: generator.cached(cache, x, jnp.full(x.shape[:2], t))

    options = {"revise": lambda estimate: flow_of(revise(estimate))} if revise else {}
    clean, last_input = solve(flow_of(generator), noise.swapaxes(0, 1), **options)
    return clean, last_input, cache.frozen()
