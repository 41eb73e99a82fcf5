"""The importer for the authors' generator tensors, which are named and laid out as PyTorch has them."""

import re
from collections.abc import Mapping

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from wc_jax.errors import InputError
from wc_jax.models.layers import Params
from wc_jax.weights import tensors

# From our paths to their names, applied in order. Their MLPs number the layers, activations included.
_RENAMES = (
    (r"controls/norm", "controls/net/0"),
    (r"(controls/net|control_adaln)/hidden", r"\1/1"),
    (r"(controls/net|control_adaln)/out", r"\1/3"),
    (r"(_embedding|ffn|mlp)/hidden", r"\1/0"),
    (r"(_embedding|ffn|mlp)/out", r"\1/2"),
    (r"time_projection", "time_projection/1"),
    (r"(kernel|scale)$", "weight"),
    (r"(weapon_embedding|_known)$", r"\1/weight"),
    (r"/", "."),
)
_IGNORED = "visibility_probe."  # A training aid behind a stop-gradient, which affects no other weight.


def _names(path: str, layers: int) -> list[str]:
    """Their name for one of our leaves. For a leaf stacked over layers, one name for each."""
    for pattern, replacement in _RENAMES:
        path = re.sub(pattern, replacement, path)
    return [path.replace(".", f".{n}.", 1) for n in range(layers)] if path.startswith("blocks.") else [path]


def _layout(path: str, shape: tuple[int, ...], patch: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Their shape for one layer's leaf, and the transpose that brings its values into our order."""
    if path == "patch_embedding/kernel":
        return (shape[1], shape[0] // patch**2, 1, patch, patch), (2, 3, 4, 1, 0)
    if path == "state_injector/proj/kernel":
        return (shape[1], shape[0], 1, 1), (2, 3, 1, 0)
    if path.endswith("kernel"):
        return (shape[-1], shape[-2], *shape[:-2]), (*range(2, len(shape)), 1, 0)
    theirs = (1, *shape) if path.endswith("modulation") else shape
    return theirs, tuple(range(len(theirs)))


def released_shapes(expected: Params, patch: int) -> dict[str, jax.ShapeDtypeStruct]:
    """The names and shapes that the authors' file has for a tree like `expected`."""
    shapes: dict[str, jax.ShapeDtypeStruct] = {}
    for path, leaf in tensors.flat(expected).items():
        shape, _ = _layout(path, leaf.shape[path.startswith("blocks/") :], patch)
        shapes |= dict.fromkeys(_names(path, leaf.shape[0]), jax.ShapeDtypeStruct(shape, leaf.dtype))
    return shapes


def import_generator(found: Mapping[str, np.ndarray], expected: Params, patch: int, source: object) -> Params:
    """Our tree from their tensors. A missing, extra or misshapen tensor is an error."""
    found = {name: value for name, value in found.items() if not name.startswith(_IGNORED)}
    if problem := tensors.mismatch(found, released_shapes(expected, patch)):
        raise InputError(f"{source}: {problem}; check that the file is a generator of these sizes")
    params = {}
    for path, leaf in tensors.flat(expected).items():
        _, order = _layout(path, leaf.shape[path.startswith("blocks/") :], patch)
        layers = [found[name].transpose(order) for name in _names(path, leaf.shape[0])]
        params[path] = np.stack(layers).reshape(leaf.shape)
    return unflatten_dict(params, sep="/")
