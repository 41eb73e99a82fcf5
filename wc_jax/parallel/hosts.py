"""Coordinates several hosts that run the same command. With a single host, every function here is trivial."""

import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jaxtyping import PyTree

from wc_jax.errors import InputError

T = TypeVar("T")


def is_first() -> bool:
    """Returns whether this is the first host, which writes the files and shows the progress."""
    return jax.process_index() == 0


def say(line: str) -> None:
    """Prints a line on the first host, over any progress bar."""
    if is_first():
        print(f"\r\033[K{line}" if sys.stdout.isatty() else line, flush=True)


def on_first(action: Callable[[], T]) -> T | None:
    """Runs `action` on the first host while the others wait. If it fails, all stop."""
    succeeded = False
    try:
        result = action() if is_first() else None
        succeeded = True
    finally:
        succeeded = broadcast(succeeded)
    if not succeeded:
        raise InputError("the first host has stopped; see its output")
    return result


def broadcast(value: PyTree) -> PyTree:
    """Returns the first host's number or flag on every host."""
    return multihost_utils.broadcast_one_to_all(np.asarray(value)).item() if jax.process_count() > 1 else value


def broadcast_list(numbers: list[int]) -> list[int]:
    """Returns the first host's numbers."""
    return [broadcast(numbers[index] if is_first() else 0) for index in range(broadcast(len(numbers)))]


def on_all(flag: bool) -> bool:
    """Returns whether `flag` holds on every host."""
    return bool(multihost_utils.process_allgather(np.asarray(flag)).all()) if jax.process_count() > 1 else flag


def share(items: Sequence[T]) -> Sequence[T]:
    """Returns this host's part of some work. The first host has the first item."""
    return items[jax.process_index() :: jax.process_count()]


def in_order(own: Iterator[T], count: int) -> Iterator[T]:
    """Yields the results of all `count` items on every host, given each host's results for its `share`."""
    if jax.process_count() == 1:
        yield from own
        return
    for done in range(0, count, jax.process_count()):
        try:
            result: PyTree = next(own, None)
        except InputError as error:  # All hosts raise it, so that none waits for this one.
            result = error
        data = np.frombuffer(pickle.dumps(result), np.uint8)  # It goes only to the hosts of this job.
        longest = multihost_utils.process_allgather(np.int32(data.size)).max()
        for row in multihost_utils.process_allgather(np.pad(data, (0, longest - data.size)))[: count - done]:
            if isinstance(result := pickle.loads(row.tobytes()), InputError):
                raise result
            yield result


def place(tree: PyTree, shardings: PyTree) -> PyTree:
    """Puts arrays that every host has on the devices. Of a mapped file, a host reads only its own shards."""

    def put(x: PyTree, sharding: NamedSharding) -> jax.Array:
        if sharding.is_fully_addressable:
            return jax.device_put(x if isinstance(x, jax.Array) else np.asarray(x), sharding)
        return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index] if x.shape else np.asarray(x))

    return jax.tree.map(put, tree, jax.tree.broadcast(shardings, tree))


def own_rows(sharding: NamedSharding, size: int) -> list[int]:
    """Returns the rows of a batch of `size` samples that this host's devices hold."""
    parts = sharding.addressable_devices_indices_map((size,)).values()
    return sorted({row for index in parts if index for row in range(size)[index[0]]})


def assemble(rows: PyTree, sharding: NamedSharding, size: int) -> PyTree:
    """Returns the whole sharded batch of `size` samples, given each host's `own_rows` of it."""
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x, (size, *x.shape[1:])), rows)


def gather(tree: PyTree) -> PyTree:
    """Returns whole NumPy copies of the arrays in `tree`. Every host must call it, and gets them all."""
    return jax.tree.map(
        lambda x: np.array(x if x.is_fully_addressable else multihost_utils.process_allgather(x, tiled=True)), tree
    )
