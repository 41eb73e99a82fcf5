"""Parameter trees as safetensors files, checked against the shapes that a model expects."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from wc_jax.errors import InputError
from wc_jax.models.layers import Params


def mismatch(found: Mapping[str, Any], expected: Mapping[str, Any]) -> str | None:
    """The first way in which named arrays differ from the expected names and shapes, in words."""
    for name in sorted(found.keys() | expected.keys()):
        if name not in found or name not in expected:
            return f"tensor {name} is {'missing' if name in expected else 'unexpected'}"
        if tuple(found[name].shape) != tuple(expected[name].shape):
            return f"tensor {name} has shape {list(found[name].shape)}, not {list(expected[name].shape)}"
    return None


def flat(params: Params) -> dict[str, Any]:
    return flatten_dict(params, sep="/")


def save(path: Path, params: Params) -> None:
    path.touch()
    mode = path.stat().st_mode
    safetensors.numpy.save_file({k: np.asarray(v, order="C") for k, v in flat(jax.device_get(params)).items()}, path)
    path.chmod(mode)  # The library's temporary file is private to its owner.


def load(path: Path, expected: Params) -> Params:
    """Reads the tree, as float32 on the host."""
    try:
        found = safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path}: cannot be read as safetensors ({error}); copy or download it again") from None
    if problem := mismatch(found, flat(expected)):
        raise InputError(f"{path}: {problem}; restore the file, and the settings that were saved with it")
    return unflatten_dict({name: value.astype(np.float32, copy=False) for name, value in found.items()}, sep="/")
