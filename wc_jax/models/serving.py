"""A generator's weights as clients hold them: arrays for each layer, in the type of their products, on a mesh.

Training stacks the layers' weights and loops over them. A GPU then copies each layer's out of the stack in every pass,
which costs little beside a backward pass, and a sixth of a client's block. Stage 4's rollouts therefore use this form.
"""

import functools

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import PyTree

from wc_jax.arrays import Array, Params
from wc_jax.errors import InputError
from wc_jax.models.conditioning import embed_text
from wc_jax.models.config import DiTConfig
from wc_jax.models.dit import Attention
from wc_jax.models.gathering import MATRIX_MODULES, cast_matrices, gathered, gathered_to_keep
from wc_jax.models.prompt import FoldedPrompt, folded, is_short
from wc_jax.models.quantized import Format, QuantizedKernel, quantize
from wc_jax.models.stack import Unstacked
from wc_jax.parallel.mesh import TENSOR, is_distributed
from wc_jax.world.frames import take

_QUANTIZED = {"self_attn": ("q", "k", "v", "o"), "cross_attn": ("q",), "ffn": ("hidden", "out")}
_IN_FLOAT32 = "time_embedding", "time_projection", "control_adaln", "head"
_IN_EACH_BLOCK = "controls", "ray_embedding"  # The embeddings with large matrices.
_SPLIT_BY_INPUT = "o", "out"  # The other matrices are split by their outputs, so a layer sums only these products.


@functools.partial(jax.jit, static_argnums=0)
def _folded(config: DiTConfig, weights: Params, text: jax.Array) -> FoldedPrompt:
    # The same type on every host, as a CPU may prepare these weights to rehearse an accelerator's block.
    return jax.tree.map(
        lambda x: x.astype(config.dtype), Attention(config).apply({"params": weights}, text, method=folded)
    )


def _widened(modules: Params) -> Params:
    """Returns `modules` with those in float32 that compute in it, whose weights each pass would otherwise convert."""
    return modules | jax.tree.map(lambda x: x.astype("float32"), {k: modules[k] for k in _IN_FLOAT32 if k in modules})


def for_clients(
    config: DiTConfig, params: Params, prompt: Array | None = None, *, eight_bits: Format | None = None
) -> Params:
    """Returns a bundle's `params` with `Unstacked` layers. A mapped file of the right type is not copied.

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
        if text is not None and is_short(config, text):
            cross = layer["cross_attn"]
            layer["cross_attn"] = {"q": cross["q"], "norm_q": cross["norm_q"], "prompt": _folded(config, cross, text)}
        for module in _QUANTIZED.keys() & layer.keys() if eight_bits else ():
            for weights in (layer[module][name] for name in _QUANTIZED[module]):
                weights["kernel"] = quantize(weights["kernel"], eight_bits)
        layers.append(cast_matrices(_widened(layer), config.types.operand))
    params = cast_matrices(_widened(params), config.types.operand, _IN_EACH_BLOCK)
    return params | {"blocks": Unstacked(tuple(layers))}


def require_chips(config: DiTConfig, chips: int) -> None:
    """Raises an error unless a generator can be split over that many devices."""
    if config.heads % chips or config.ffn_dim % chips:
        raise InputError(f"chips: {chips} cannot share the model's {config.heads} attention heads; choose a divisor")


def layouts(weights: PyTree) -> PyTree[P]:
    """Returns how each array in a pytree that holds `for_clients` weights is split over the `tensor` axis.

    As in Megatron, a device has some of each layer's attention heads and hidden units. All else is replicated.
    """

    def layout(path: tuple, leaf: Array | QuantizedKernel | FoldedPrompt) -> PyTree[P]:
        keys = [getattr(part, "key", None) for part in path]
        if isinstance(leaf, FoldedPrompt):
            return jax.tree.map(lambda x: P() if x.ndim == 1 else P(None, TENSOR), leaf)
        if "blocks" not in keys or keys[-3] not in MATRIX_MODULES:
            return P()
        inputs, outputs = (TENSOR, None) if keys[-2] in _SPLIT_BY_INPUT else (None, TENSOR)
        if isinstance(leaf, QuantizedKernel):
            return leaf.replace(values=P(outputs, inputs), scale=P(outputs))
        return P(outputs) if leaf.ndim == 1 else P(inputs, outputs)

    return jax.tree.map_with_path(layout, weights, is_leaf=lambda x: isinstance(x, QuantizedKernel | FoldedPrompt))


def shardings(weights: PyTree, mesh: Mesh | AbstractMesh) -> PyTree[NamedSharding]:
    """Returns the `layouts` of `weights` on a mesh of clients."""
    return jax.tree.map(lambda layout: NamedSharding(mesh, layout), layouts(weights))
