"""Loads batches onto the devices, and splits them into microbatches for gradient accumulation."""

import time
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from wc_jax.arrays import Array
from wc_jax.models.spec import ModelConfig
from wc_jax.parallel.pod import Pod
from wc_jax.world.frames import Window

Metrics = dict[str, Array]

BatchSource = Callable[[int], Iterator[PyTree]]
"""Takes the number of a batch, and returns an iterator over this host's rows of that batch and of the later ones."""


def as_trained(model: ModelConfig, batch: Window) -> Window:
    """Returns `batch` without its player history, unless the `model` trains with one. The release did not."""
    return batch if model.conditioning.history_in_training else batch.without_history()


class Batches:
    """A run's batches, indexed by step and sharded over the devices.

    Reading them in order is fastest, because the next ones are prefetched.
    """

    def __init__(
        self, pod: Pod, source: BatchSource, size: int, *, every: int = 1, new_shapes: Iterable[int] = (0,)
    ) -> None:
        """Serves one batch of `size` samples per `every` steps. `new_shapes` lists the first batch of each shape."""
        self.waited = 0.0  # The seconds spent waiting for the loader so far.
        self.steps_with_new_shapes = [number * every for number in new_shapes]
        self._pod = pod
        self._source = source
        self._size = size
        self._every = every
        self._rows: Iterator[PyTree] = iter(())
        self._next = -1

    def changed(self, change: Callable[[PyTree], PyTree]) -> "Batches":
        """Returns these batches with a `change`, which is made to this host's rows."""
        return Batches(self._pod, lambda start: map(change, self._source(start)), self._size, every=self._every)

    def __getitem__(self, step: int) -> PyTree:
        number = step // self._every
        clock = time.perf_counter()
        if number != self._next:
            self._rows = self._source(number)
        rows = next(self._rows)
        self._next = number + 1
        self.waited += time.perf_counter() - clock
        return self._pod.assemble(rows, self._size)


def validation_key(number: jax.Array) -> jax.Array:
    """Returns the key of held-out batch `number`. It ignores the run's seed, so that runs can be compared."""
    return jax.random.fold_in(jax.random.key(0), number)


def _in_parts(batches: PyTree, parts: int) -> PyTree:
    """Reshapes [B, ...] to [parts, B / parts, ...] in such a way that no sample leaves its device."""
    return jax.tree.map(lambda x: x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1), batches)


def map_microbatches(function: Callable, parts: int, *batches: PyTree) -> jax.Array:
    """Returns `function(*batches)`, computed on `parts` equal microbatches, one after another."""
    if parts <= 1:
        return function(*batches)
    results = jax.lax.map(lambda part: function(*part), _in_parts(batches, parts))
    return jax.lax.collapse(results.swapaxes(0, 1), 0, 2)


def mean_over_microbatches(function: Callable, parts: int, *batches: PyTree) -> PyTree:
    """Returns the mean of `function` over `parts` equal microbatches of `batches`, computed one after another."""
    if parts <= 1:
        return function(*batches)
    split = _in_parts(batches, parts)
    function = jax.jit(function)  # So that it is traced once.
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *jax.tree.map(lambda x: x[0], split)))

    def add(total: PyTree, part: tuple) -> tuple[PyTree, None]:
        return jax.tree.map(lambda a, b: a + b / parts, total, function(*part)), None

    return jax.lax.scan(add, zero, split)[0]
