"""The baselines that generate several players' views jointly, in one transformer."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.models.extensions.config import GeneratorConfig
from wc_jax.models.extensions.hook import Hook
from wc_jax.models.inputs import Conditions, Embeddings
from wc_jax.models.layers import ZEROS, RopeTable, rope_table


@dataclasses.dataclass(frozen=True)
class JointViews(Hook):
    """Lets each view attend to the tokens of all.

    Views are told apart by an embedding, as in Solaris, or else by their columns in one wide RoPE table.
    """

    config: GeneratorConfig

    def _view_of_each_row(self, batch: int) -> np.ndarray:
        return np.arange(batch) * self.config.views // batch

    def embed(self, embeddings: Embeddings, conditions: Conditions, module: nn.Module) -> Embeddings:
        if self.config.side_by_side:
            return embeddings
        table = module.param("view_embedding", ZEROS, (self.config.views, self.config.dim))
        return embeddings.replace(extra=embeddings.extra | {"view_embedding": table})

    def rope(self, table: RopeTable, frames: jax.Array, grid: tuple[int, int], batch: int) -> RopeTable:
        if not self.config.side_by_side:
            return table
        rows, columns = grid

        def own_columns(wide: jax.Array) -> jax.Array:
            by_view = jnp.moveaxis(wide.reshape(len(frames), rows, self.config.views, columns, -1), 2, 0)
            return jax.lax.collapse(by_view, 2, 4)[self._view_of_each_row(batch), None]

        return jax.tree.map(own_columns, rope_table(frames, (rows, self.config.views * columns), self.config.head_dim))

    def before_layer(self, x: jax.Array, cond: Embeddings) -> jax.Array:
        if self.config.side_by_side:
            return x
        return x + cond.extra["view_embedding"][self._view_of_each_row(len(x)), None, None]

    def keys_values(self, keys_values: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        def of_all_views(x: jax.Array) -> jax.Array:
            joined = jnp.concatenate(jnp.split(x, self.config.views), 3)
            return jnp.concatenate([joined] * self.config.views)

        return jax.tree.map(of_all_views, keys_values)
