"""The devices of a training run. Every program that a run needs is compiled and called through its `Pod`.

`wc_jax.parallel.absent` has the same interface for devices that are not there, which is how a run is rehearsed.
"""

import functools
import time
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import PyTree

from wc_jax.parallel import compiler, hosts
from wc_jax.parallel.devices import memory_bytes
from wc_jax.parallel.mesh import BATCH, MeshShape, shardings, training_mesh


def _export(tensor: jax.Array, layer: jax.Array | None = None) -> jax.Array:
    return tensor if layer is None else tensor[layer]


class Pod:
    """A training mesh, with the ways to put arrays on it, run programs on it and read their results."""

    def __init__(self, mesh: Mesh | AbstractMesh, memory: float, *, deterministic: bool = False) -> None:
        self.mesh = mesh
        self.memory = memory  # The bytes that a run may use on each device.
        self.compile_seconds = 0.0  # The time spent compiling so far.
        self._deterministic = deterministic
        self._gather = self.jit(_export)

    @classmethod
    def of_devices(cls, devices: Sequence[jax.Device], shape: MeshShape, *, deterministic: bool = False) -> "Pod":
        """Returns the pod of `devices`. All hosts plan with the first one's memory, so that they agree."""
        megabytes = hosts.broadcast(memory_bytes() >> 20)
        return cls(training_mesh(shape, devices), megabytes << 20, deterministic=deterministic)

    @property
    def shape(self) -> MeshShape:
        """The number of devices along each axis of the mesh."""
        return MeshShape(*self.mesh.axis_sizes)

    def shardings(self, tree: PyTree) -> PyTree:
        """Returns the shardings of weights, or of a training state."""
        return shardings(tree, self.mesh)

    def place(self, tree: PyTree, layout: P | None = None) -> PyTree:
        """Puts arrays that every host has on the devices, sharded as weights are unless a `layout` is given."""
        return hosts.place(tree, self._laid_out(tree, layout))

    def _laid_out(self, tree: PyTree, layout: P | None) -> PyTree:
        return self.shardings(tree) if layout is None else NamedSharding(self.mesh, layout)

    def own_rows(self, batch_size: int) -> list[int]:
        """Returns the rows of a batch that this host must load."""
        return hosts.own_rows(NamedSharding(self.mesh, BATCH), batch_size)

    def assemble(self, rows: PyTree, batch_size: int) -> PyTree:
        """Returns the whole batch, split over the devices, from each host's `own_rows`."""
        return hosts.assemble(rows, NamedSharding(self.mesh, BATCH), batch_size)

    def fetch(self, tree: PyTree) -> PyTree:
        """Returns NumPy copies of results that every device holds whole."""
        return jax.device_get(tree)

    def gather(self, tensor: jax.Array) -> np.ndarray:
        """Returns a NumPy copy of a sharded tensor. Every host must ask for it, and only the first may read it."""
        if tensor.sharding.is_fully_replicated:
            return self.fetch(tensor)
        if tensor.ndim < 3 or tensor.sharding.shard_shape(tensor.shape)[0] < tensor.shape[0]:
            return self.fetch(self._gather(tensor))
        # A stack of layers can be larger than all that a training step needs, so it comes one layer at a time.
        return self._stacked(tensor, (self.fetch(self._gather(tensor, layer)) for layer in range(tensor.shape[0])))

    def _stacked(self, like: jax.Array, layers: Iterator[np.ndarray]) -> np.ndarray:
        whole = np.empty(like.shape, like.dtype)  # It takes memory only where it is written.
        for number, layer in enumerate(layers):
            if hosts.is_first():
                whole[number] = layer
        return whole

    def jit(self, function: Callable, layout: P | None = P()) -> Callable:  # noqa: B008
        """Returns `function` as a program on the mesh. Its results have `layout`, or that of weights if it is None."""
        return self._program(function, lambda results: self._laid_out(results, layout), donate=())

    def jit_step(self, step: Callable) -> Callable:
        """Returns `step`, which maps (state, ...) to (state, metrics), as a program that donates the old state."""
        return self._program(
            step, lambda results: (self.shardings(results[0]), NamedSharding(self.mesh, P())), donate=(0,)
        )

    def _program(
        self, function: Callable, out_shardings: Callable[[PyTree], PyTree], donate: tuple[int, ...]
    ) -> Callable:
        """Returns `function` compiled once for each signature of its arguments, with the time spent on that counted."""
        name = function.__name__.strip("_").replace("_", " ")
        compiled: dict[object, Callable] = {}

        def call(*arguments: PyTree) -> PyTree:
            leaves, structure = jax.tree.flatten(arguments)
            signature = structure, tuple((np.shape(leaf), getattr(leaf, "dtype", None)) for leaf in leaves)
            if signature not in compiled:
                jax.block_until_ready(arguments)  # Work that is under way must not count as compiling.
                clock = time.perf_counter()
                if function is not _export or not compiled:
                    hosts.say(f"Compiling {name} ...")
                with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
                    traced_once = jax.jit(function, inline=True)
                    layout = out_shardings(traced_once.eval_shape(*arguments))
                    traced = jax.jit(traced_once, out_shardings=layout, donate_argnums=donate).trace(*arguments)
                    compiled[signature] = self._compile(name, traced, layout)
                self.compile_seconds += time.perf_counter() - clock
            return compiled[signature](*arguments)

        return call

    def _compile(self, name: str, traced: jax.stages.Traced, layout: PyTree) -> Callable:
        return traced.lower().compile(self.compiler_options)

    @functools.cached_property
    def compiler_options(self) -> compiler.Options:
        """The tuned options that this version of XLA knows. It drops and renames some in most releases."""
        device = self.mesh.abstract_mesh.abstract_device
        assert device is not None
        options = compiler.tuned_options(device.platform, device.device_kind, deterministic=self._deterministic)
        return {name: value for name, value in options.items() if self._accepts({name: value})}

    def _accepts(self, options: compiler.Options) -> bool:
        scalar = jax.ShapeDtypeStruct((), np.float32, sharding=NamedSharding(self.mesh, P()))
        try:
            jax.jit(_export).lower(scalar).compile(options)
        except jax.errors.JaxRuntimeError:
            hosts.say(f"This version of XLA refuses the option {next(iter(options))}, so it is left out.")
            return False
        return True
