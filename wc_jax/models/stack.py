"""Runs the DiT's layers one after another, whether their weights are stacked or each has its own."""

import functools
from typing import TYPE_CHECKING

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.arrays import Params, Tokens
from wc_jax.models.gathering import gathered
from wc_jax.models.kv_cache import KeysValues
from wc_jax.parallel.attention import save_attention_policy

if TYPE_CHECKING:
    from wc_jax.models.dit import DiTBlock, SharedInputs

_REMAT_POLICIES = {
    "nothing": None,
    "attention": save_attention_policy,
    "products": jax.checkpoint_policies.save_from_both_policies(
        save_attention_policy, jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    ),
}


class Unstacked(flax.struct.PyTreeNode):
    """The weights of each layer as arrays of their own. Clients hold them so, in place of a stack."""

    layers: tuple[Params, ...]


def _apply(block: "DiTBlock", params: Params, *inputs: object, keys_only: bool = False) -> tuple[Tokens, KeysValues]:
    return block.apply({"params": params}, *inputs, keys_only)  # type: ignore[return-value]


_apply_traced_once = jax.jit(_apply, static_argnums=0, inline=True)


def run_layers(
    dit: nn.Module, block: "DiTBlock", x: Tokens, past: tuple | None, shared: "SharedInputs", *, keys_only: bool
) -> tuple[Tokens, KeysValues | None]:
    """Passes `x` through the layers, whose weights are the `blocks` of `dit`.

    Stacked layers also return their keys and values, stacked. `Unstacked` ones write them into their `past`.
    """
    config = block.config
    index = np.arange(config.layers)  # A constant, so that the compiler drops the field from all other layers.
    injects = index == config.injector_block
    if dit.is_initializing():
        keys = jax.random.split(dit.make_rng("params"), config.layers)
        dit.put_variable(
            "params", "blocks", jax.vmap(lambda key: block.init(key, x, True, None, shared)["params"])(keys)
        )
        return x, None

    weights: Params | Unstacked = dit.get_variable("params", "blocks")
    if isinstance(weights, Unstacked):
        x = x.astype(config.types.result)  # As in the release. Only training needs the residual in float32.
        for number, params in enumerate(weights.layers):
            x, _ = _apply_traced_once(block, params, x, injects[number], past and past[number], shared)
        return x, None

    def layer(x: Tokens, inputs: tuple) -> tuple[Tokens, KeysValues]:
        params, injects, past, stops = inputs
        apply = _apply_traced_once if config.unroll else _apply
        run = functools.partial(apply, block, gathered(params, config.dtype), x, injects, past, shared)
        return run() if stops is None else jax.lax.cond(stops, functools.partial(run, keys_only=True), run)

    if config.remat:
        layer = jax.checkpoint(layer, prevent_cse=config.unroll, policy=_REMAT_POLICIES[config.remat_keeps])
    if not config.unroll:
        return jax.lax.scan(layer, x, (weights, injects, past, index == config.layers - 1 if keys_only else None))

    # Outside a scan, the compiler drops the unused part of the last layer by itself, in the backward pass too.
    stacks, structure = jax.tree.flatten((weights, injects, past, None))
    keys_values = []
    for leaves in zip(*map(jnp.unstack, stacks), strict=True):
        x, own = layer(x, jax.tree.unflatten(structure, leaves))
        keys_values.append(own)
    return x, jax.tree.map(lambda *parts: jnp.stack(parts), *keys_values)
