"""Times a window through our DiT and through Diffusers' Wan transformer of the same size, in PyTorch.

Ours also has the controls, the rays and the player state field. Neither rematerialises, and neither runs an optimizer.
"""

import dataclasses
import importlib.util
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.arrays import Params
from wc_jax.bench.workload import Workload
from wc_jax.data.made_up import windows
from wc_jax.models import serving
from wc_jax.models.conditions import bind
from wc_jax.models.random_weights import random_params
from wc_jax.models.spec import ModelSpec
from wc_jax.system import timing
from wc_jax.world.frames import Window

FRAMES = 21  # Latent frames in the timed window.


def comparable(spec: ModelSpec) -> bool:
    """Returns whether Diffusers is installed and can run a model like `spec` on the same device.

    Its model always has cross-attention, so `spec` must take a prompt.
    """
    if not (spec.generator.text_dim and importlib.util.find_spec("torch") and importlib.util.find_spec("diffusers")):
        return False
    import torch

    return jax.default_backend() == "cpu" or torch.cuda.is_available()


def time_dit(work: Workload, layers: int) -> tuple[float, float]:
    """Returns the seconds of a forward pass through that many `layers` of our DiT, and of forward with backward."""
    sizes = dataclasses.replace(work.spec.generator, layers=layers, remat=False)
    spec = dataclasses.replace(work.spec, generator=sizes, stage=2)

    def loss(params: Params, prompt: jax.Array, batch: Window) -> jax.Array:
        generator = bind(spec, params, prompt, batch, batch.frames.latents[:, :1])
        return jnp.square(generator.bidirectional(batch.frames.latents, jnp.full((1, FRAMES), 500.0))).mean()

    batch = windows(spec.game, spec.clock, spec.latent_shape, size=1, frames=FRAMES)
    params = random_params(spec.param_shapes(), sizes.dtype)
    prompt = work.weights.prompt
    forward = timing.jitted_seconds(loss, serving.for_clients(sizes, params, prompt), prompt, batch)
    return forward, timing.jitted_seconds(jax.grad(loss), params, prompt, batch)


def seconds_per_player(work: Workload, players: int, *, jointly: bool) -> float:
    """Returns the seconds per player of one forward pass over frame 0 and one block.

    Each view is denoised alone with a player state field, or all views are denoised `jointly` with state tokens.
    """
    c = work.spec.generator
    game = dataclasses.replace(work.spec.game, players=players)
    joint = dataclasses.replace(c, views=players, injector_hidden=0, state_hidden=min(c.dim, 1024))
    spec = dataclasses.replace(work.spec, game=game, generator=joint if jointly else c, stage=2)

    def flow(params: Params, prompt: jax.Array, batch: Window) -> jax.Array:
        latents = batch.frames.latents
        return bind(spec, params, prompt, batch, latents[:, :1]).bidirectional(
            latents, jnp.full(latents.shape[:2], 500.0)
        )

    batch = windows(game, spec.clock, spec.latent_shape, size=players, frames=1 + spec.block)
    arguments = random_params(spec.param_shapes(), c.dtype), work.weights.prompt, batch
    return timing.jitted_seconds(flow, *arguments) / players


def time_diffusers(work: Workload, layers: int, precision: str) -> tuple[float, float]:
    """Returns the two times of `time_dit` for Diffusers' model, in "float32" or "bfloat16".

    On a CPU only the products are in bfloat16, as ours are. A whole model in that type is far slower on Arm.
    """
    import diffusers
    import torch

    c = work.spec.generator
    height, width, channels = work.spec.latent_shape
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    dtype = torch.float32 if device == "cpu" else getattr(torch, precision)
    torch.set_float32_matmul_precision("highest" if precision == "float32" else "medium")
    model: Any = diffusers.WanTransformer3DModel(
        (1, c.patch, c.patch), c.heads, c.dim // c.heads, channels, channels, c.text_dim, c.freq_dim, c.ffn_dim, layers
    )
    # The model's own `to` warns about its norms, whose precision does not change the time.
    torch.nn.Module.to(model, device, dtype)
    latents = torch.randn(1, channels, FRAMES, height, width, device=device, dtype=dtype)
    prompt = torch.zeros(1, c.text_len, c.text_dim, device=device, dtype=dtype)
    prompt[:, : work.weights.prompt.shape[1]] = torch.tensor(np.asarray(work.weights.prompt, np.float32))

    def run(backward: bool) -> float:
        model.zero_grad()
        with torch.set_grad_enabled(backward):
            loss = model(latents, torch.tensor([500.0], device=device), prompt).sample.square().mean()
        if backward:
            loss.backward()
        return loss.item()

    return timing.median_seconds(run, False), timing.median_seconds(run, True)
