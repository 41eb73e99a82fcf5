"""Reads and writes parameter trees as safetensors files.

Tensors are memory-mapped when read and are written one by one, so none is held twice.
"""

import dataclasses
import functools
import hashlib
import json
import math
import mmap
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import PyTree
from numpy.typing import DTypeLike
from tqdm import tqdm

from wc_jax.arrays import Array, Params
from wc_jax.errors import InputError
from wc_jax.system.files import require_content, sha256
from wc_jax.weights import release

_ALIGNMENT = 64  # On a CPU, JAX uses a mapped tensor in place if it starts at a multiple of this.
_STRIP = 64  # So many columns of a transposed matrix stay in a processor's cache.
_DTYPES = {"F64": "f8", "F32": "f4", "F16": "f2", "BF16": jnp.bfloat16, "I64": "i8", "I32": "i4", "BOOL": "?"}


@dataclasses.dataclass(frozen=True)
class Lazy:
    """An array that is made only when NumPy asks for it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    make: Callable[[], np.ndarray]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.make(), dtype or self.dtype).reshape(self.shape)

    def __getitem__(self, index: tuple | slice | int) -> np.ndarray:
        """Returns a part, and reads no more of a mapped file than that."""
        return np.asarray(self.make().reshape(self.shape)[index], self.dtype)


Tensor = Array | Lazy
"""A weight that may be on a device, in a mapped file, or not made yet."""


def cast(tensor: Tensor, dtype: DTypeLike) -> Lazy:
    """Returns a `Lazy` copy of `tensor` in another `dtype`."""
    return Lazy(tuple(tensor.shape), np.dtype(dtype), lambda: np.asarray(tensor))


def mismatch(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> str | None:
    """Describes the first way in which `found` differs from the `expected` names and shapes, or returns None."""
    for name in sorted(found.keys() | expected.keys()):
        if name not in found or name not in expected:
            return f"tensor {name} is {'missing' if name in expected else 'unexpected'}"
        if tuple(found[name].shape) != tuple(expected[name].shape):
            return f"tensor {name} has shape {list(found[name].shape)}, not {list(expected[name].shape)}"
    return None


def flat(params: Params) -> dict[str, Tensor]:
    """Returns the leaves of `params` by their paths, which are joined with slashes."""
    return flatten_dict(params, sep="/")


def _bytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def in_file_order(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns `tensors` in the order in which they are written, which keeps each as aligned as its size allows."""
    return dict(sorted(tensors.items(), key=lambda item: (-math.gcd(_bytes(item[1]), _ALIGNMENT), item[0])))


def contiguous(array: np.ndarray) -> np.ndarray:
    """Returns `array` in row-major order. A transposed one is copied by strips, which is nine times as fast."""
    if array.flags.c_contiguous:
        return array
    copy = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[-1], _STRIP):
        copy[..., start : start + _STRIP] = array[..., start : start + _STRIP]
    return copy


def write(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
    """Writes a safetensors file one tensor at a time. The library's own writer holds all of them in memory, twice."""
    codes = {np.dtype(dtype): code for code, dtype in _DTYPES.items()}
    tensors = in_file_order(tensors)
    end = 0
    header: dict = {"__metadata__": metadata} if metadata else {}
    for name, tensor in tensors.items():
        start = end
        end = end + _bytes(tensor)
        header[name] = {"dtype": codes[tensor.dtype], "shape": [*map(int, tensor.shape)], "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    progress = tqdm(desc=f"Writing {path.name}", total=end, unit="B", unit_scale=True, delay=2)
    with path.open("wb") as file, progress:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            progress.update(file.write(contiguous(np.asarray(tensor)).reshape(-1).view(np.uint8).data))


def _read_pickle(path: Path) -> dict[str, Lazy]:
    """Returns the tensors of a PyTorch file. A pickle can hold code, so only the published ones are opened at all."""
    if sha256(path) not in release.PICKLES.values():
        raise InputError(f"{path}: is not the published {' or '.join(release.PICKLES)}; use a .safetensors file")
    try:
        import torch
    except ImportError:
        raise InputError(f'{path}: needs PyTorch; run `pip install ".[torch]"`, or use a .safetensors file') from None
    found = torch.load(path, "cpu", weights_only=True)
    return {name: cast(tensor.float().numpy(), np.float32) for name, tensor in found.items()}


def read(path: Path) -> dict[str, Lazy]:
    """Returns the tensors of a safetensors file by name. The file is memory-mapped only while some are in use."""
    require_content(path)
    if path.suffix == ".pth":
        return _read_pickle(path)
    try:
        safetensors.safe_open(path, "np")  # Checks the header against the file's length.
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path}: cannot be read as safetensors ({error}); copy or download it again") from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    in_use: weakref.WeakValueDictionary[Path, mmap.mmap] = weakref.WeakValueDictionary()

    def view(dtype: np.dtype, count: int, offset: int) -> np.ndarray:
        """Returns a tensor's values. All share one map, because each map holds a file descriptor."""
        if (whole := in_use.get(path)) is None:
            with path.open("rb") as file:
                whole = in_use[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(whole, dtype, count, offset)

    found = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise InputError(f"{path}: tensor {name} has the type {entry['dtype']}; use weights that are not quantised")
        dtype = np.dtype(_DTYPES[entry["dtype"]])
        shape = tuple(entry["shape"])
        mapped = functools.partial(view, dtype, math.prod(shape), start + entry["data_offsets"][0])
        found[name] = Lazy(shape, dtype, mapped)
    return found


def digest(weights: PyTree, *, settings: object = None) -> str:
    """Returns the SHA-256 of all arrays in the pytree `weights`, and of the text of any `settings`."""
    found = hashlib.sha256(b"" if settings is None else repr(settings).encode())
    for leaf in jax.tree.leaves(weights):
        found.update(np.ascontiguousarray(leaf).view(np.uint8).data)
    return found.hexdigest()


def save(path: Path, params: Params) -> None:
    """Writes a parameter tree as a safetensors file."""
    write(path, flat(params))


def load(path: Path, expected: Params | None = None) -> Params:
    """Reads a tree with any `expected` shapes on the host. bfloat16 stays as it is, and all else becomes float32."""
    found = read(path)
    if expected is not None and (problem := mismatch(found, flat(expected))):
        raise InputError(f"{path}: {problem}; restore the file, and the settings that were saved with it")
    arrays = {name: np.asarray(x, x.dtype if x.dtype == jnp.bfloat16 else np.float32) for name, x in found.items()}
    return unflatten_dict(arrays, sep="/")
