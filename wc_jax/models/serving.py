"""A generator's weights as clients hold them: arrays for each layer, in the type of their products, on a mesh.

Training stacks the layers' weights and loops over them. A GPU then copies each layer's out of the stack in every pass,
which costs little beside a backward pass, and a sixth of a client's block. Stage 4's rollouts therefore use this form.
"""

import functools
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from wc_jax.arrays import Array
from wc_jax.errors import InputError
from wc_jax.models.conditioning import embed_text
from wc_jax.models.config import DiTConfig
from wc_jax.models.dit import Attention
from wc_jax.models.gathering import gathered, gathered_to_keep
from wc_jax.models.layers import Params, to_fp8
from wc_jax.models.quantization import MATRIX_MODULES, cast_matrices
from wc_jax.parallel.mesh import TENSOR, is_distributed
from wc_jax.world.frames import take

_IN_FP8 = {"self_attn": ("q", "k", "v", "o"), "cross_attn": ("q",), "ffn": ("hidden", "out")}
_IN_FLOAT32 = "time_embedding", "time_projection", "control_adaln", "head"
_SPLIT_BY_INPUT = "o", "out"  # The other matrices are split by their outputs, so a layer sums only these products.


@jax.jit
def _fp8_form(kernel: jax.Array) -> Params:
    rounded, scale = to_fp8(kernel.T)  # A GPU multiplies FP8 only in this layout, and would transpose any other.
    return {"kernel_fp8": rounded, "kernel_scale": scale[:, 0]}


@functools.partial(jax.jit, static_argnums=0)
def _read_prompt(config: DiTConfig, weights: Params, text: jax.Array) -> Any:
    prompt: Any = Attention(config).apply({"params": weights}, text, method="read_prompt")
    # The same type on every host, as a CPU may prepare these weights to rehearse an accelerator's block.
    return {name: x.astype(config.dtype) for name, x in prompt.items()}


def _widened(modules: Params) -> Params:
    """Returns `modules` with those in float32 that compute in it, whose weights each pass would otherwise convert."""
    return modules | jax.tree.map(lambda x: x.astype("float32"), {k: modules[k] for k in _IN_FLOAT32 if k in modules})


def for_clients(config: DiTConfig, params: Params, prompt: Array | None = None, *, fp8: bool = False) -> Params:
    """Returns a bundle's `params` with a tuple of `layers`. A mapped file of the right type is not copied.

    A short `prompt` never changes, so its keys and values replace the matrices that make them. On a training mesh,
    every device gets all of the weights.
    """
    stacks = params["blocks"]
    params = gathered({name: part for name, part in params.items() if name != "blocks"}, config.dtype)
    text = embed_text(config, prompt, params) if config.text_dim else None
    layers = []
    for number in range(config.layers):
        layer = take(stacks, number)
        if is_distributed():
            layer = gathered_to_keep(layer, config.dtype)
        if text is not None and text.shape[1] < config.text_len:
            cross = layer["cross_attn"]
            layer["cross_attn"] = {
                "q": cross["q"],
                "norm_q": cross["norm_q"],
                "prompt": _read_prompt(config, cross, text),
            }
        for module in _IN_FP8.keys() & layer.keys() if fp8 else ():
            for weights in (layer[module][name] for name in _IN_FP8[module]):
                weights |= _fp8_form(weights.pop("kernel"))
        layers.append(cast_matrices(_widened(layer), config.types.operand))
    return _widened(params) | {"layers": tuple(layers)}


def require_chips(config: DiTConfig, chips: int) -> None:
    """Raises an error unless a generator can be split over that many devices."""
    if config.heads % chips or config.ffn_dim % chips:
        raise InputError(f"chips: {chips} cannot share the model's {config.heads} attention heads; choose a divisor")


def layouts(weights: Any) -> Any:
    """Returns how each array in a pytree that holds `for_clients` weights is split over the `tensor` axis.

    As in Megatron, a device has some of each layer's attention heads and hidden units. All else is replicated.
    """

    def layout(path: tuple, leaf: Any) -> P:
        keys = [getattr(part, "key", None) for part in path]
        if "layers" not in keys or keys[-3] not in MATRIX_MODULES:
            return P()
        if keys[-2] == "prompt":
            return P() if keys[-1] == "bias" else P(None, TENSOR)
        by_input = keys[-2] in _SPLIT_BY_INPUT
        if leaf.ndim == 1:
            return P() if by_input else P(TENSOR)
        return P(TENSOR) if by_input == (keys[-1] == "kernel") else P(None, TENSOR)

    return jax.tree.map_with_path(layout, weights)


def shardings(weights: Any, mesh: Mesh | AbstractMesh) -> Any:
    """Returns the `layouts` of `weights` on a mesh of clients."""
    return jax.tree.map(lambda layout: NamedSharding(mesh, layout), layouts(weights))
