"""Cross-attention to a short prompt, whose padding is one row and whose values have the output layer folded in."""

from typing import TYPE_CHECKING

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from wc_jax.arrays import Tokens
from wc_jax.models.config import DiTConfig
from wc_jax.models.lora import Adapted
from wc_jax.parallel.attention import split_heads
from wc_jax.parallel.mesh import TENSOR, is_distributed, tensor_axis

if TYPE_CHECKING:
    from wc_jax.models.dit import Attention


def is_short(config: DiTConfig, text: jax.Array) -> bool:
    """Returns whether the last row of the embedded prompt `text` stands for all of its padding."""
    return text.shape[1] < config.text_len


def keys_values(attention: "Attention", text: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the keys and values [B, heads, rows, d] that a cross-attention makes of `text`."""
    width = attention.config.head_dim
    return split_heads(attention.norm_k(attention.k(text)), width), split_heads(attention.v(text), width)


class FoldedPrompt(flax.struct.PyTreeNode):
    """All that a layer's cross-attention needs of a prompt. With few rows, folding is cheaper than an output layer."""

    keys: Float[jax.Array, "#B heads rows d"]
    values: Float[jax.Array, "#B heads rows D"]
    bias: Float[jax.Array, " D"]

    def attend(self, q: Tokens, config: DiTConfig) -> Tokens:
        """Returns the cross-attention's output for the normalised queries `q`."""
        rows = self.keys.shape[2]
        # The last row stands for all the padding, so its logit gains the log of the number of copies.
        repeats = np.log([1] * (rows - 1) + [config.text_len - rows + 1], dtype=np.float32)
        heads = split_heads(q, config.head_dim)
        logits = jnp.einsum("bhfsd,bhkd->bfshk", heads, self.keys, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(logits * config.head_dim**-0.5 + repeats).astype(q.dtype)
        wide = jnp.float32 if is_distributed() else None  # The values' gradient is summed over the devices.
        read = jnp.einsum("bfshk,bhko->bfso", weights, self.values, preferred_element_type=wide)
        return (jax.lax.psum(read, TENSOR) if tensor_axis() else read).astype(jnp.float32) + self.bias


def folded(attention: "Attention", text: jax.Array) -> FoldedPrompt:
    """Returns `text` as a cross-attention reads it. A client has this among its weights, so it is made only once."""
    if attention.has_variable("params", "prompt"):
        return attention.get_variable("params", "prompt")
    config = attention.config
    out = jax.tree.map(lambda x: x.astype(config.types.result), attention.o.variables["params"])
    keys, values = keys_values(attention, text)

    def by_head(matrix: jax.Array) -> jax.Array:
        return jnp.einsum("bhkd,hdo->bhko", values, matrix.reshape(-1, config.head_dim, matrix.shape[-1]))

    kernel = out["kernel"]
    values = by_head(kernel.base) + by_head(kernel.down) @ kernel.up if isinstance(kernel, Adapted) else by_head(kernel)
    return FoldedPrompt(keys, values, out["bias"])
