"""The state model's code for a position: a cell of the map, a sub-cell of it, and an offset from that one's centre."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

SUB_CELLS = (4, 4, 1)  # The number of sub-cells along a cell's x, y and z.


@dataclasses.dataclass(frozen=True)
class CellTable:
    """The cells of all maps in which a player can be. They are the classes of the state model's cell classifier."""

    size: tuple[float, float, float]  # The size of a cell, in u.
    cells: tuple[tuple[int, int, int, int], ...]  # Each cell's map, and its x, y and z index on that map.

    @classmethod
    def covering(cls, size: tuple[float, float, float], map_ids: np.ndarray, positions: np.ndarray) -> "CellTable":
        """Returns the table of the cells that hold any of `positions` [n, 3], which are on the maps `map_ids` [n]."""
        rows = np.unique(np.column_stack([map_ids, np.floor(positions / size)]).astype(int), axis=0)
        return cls(size, tuple(map(tuple, rows.tolist())))

    @property
    def origins(self) -> np.ndarray:
        """The lowest corner of each cell, [cells, 3]."""
        return (np.array(self.cells)[:, 1:] * self.size).astype(np.float32)

    @property
    def offset_bound(self) -> np.ndarray:
        """The largest offset along each axis, [3], which is half the size of a sub-cell."""
        return (np.array(self.size) / SUB_CELLS / 2).astype(np.float32)

    @property
    def sub_cell_centres(self) -> np.ndarray:
        """The centre of each sub-cell relative to its cell's origin, [sub-cells, 3]."""
        index = np.indices(SUB_CELLS[::-1]).reshape(3, -1)[::-1].T  # x runs fastest.
        return (2 * index + 1).astype(np.float32) * self.offset_bound

    def on_map(self, map_id: jax.Array) -> jax.Array:
        """Returns which cells belong to the map `map_id`, as [..., cells]."""
        return jnp.asarray(map_id)[..., None] == np.array(self.cells)[:, 0]

    def decode(self, cell: jax.Array, sub_cell: jax.Array, offset: jax.Array) -> jax.Array:
        """Returns the position [..., 3] that a cell, a sub-cell and an offset stand for."""
        return jnp.asarray(self.origins)[cell] + jnp.asarray(self.sub_cell_centres)[sub_cell] + offset

    def encode(self, map_id: jax.Array, position: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        """Returns the cell, sub-cell and offset of `position` [..., 3], and whether the table has that cell."""
        index, inside = jnp.divmod(position, jnp.array(self.size))
        matches = self.on_map(map_id) & (index[..., None, :] == np.array(self.cells)[:, 1:]).all(-1)
        x, y, z = jnp.unstack(jnp.minimum(inside // (2 * self.offset_bound), np.array(SUB_CELLS) - 1), axis=-1)
        sub_cell = (x + SUB_CELLS[0] * (y + SUB_CELLS[1] * z)).astype(int)
        return matches.argmax(-1), sub_cell, inside - jnp.asarray(self.sub_cell_centres)[sub_cell], matches.any(-1)
