"""Converts between Flax parameter trees and published tensors, which have PyTorch's names and axis orders."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax.traverse_util import unflatten_dict

from wc_jax.arrays import Params
from wc_jax.errors import InputError
from wc_jax.weights import tensors
from wc_jax.weights.tensors import Lazy, Tensor

Tensors = Mapping[str, Tensor]
Renames = tuple[tuple[str, Any], ...]
"""Patterns and their replacements, applied in order."""

# These map Flax paths to the authors' PyTorch names, in which an MLP's layers are numbered, activations included.
GENERATOR: Renames = (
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
STATE_NETWORKS: Renames = (
    (r"(layers_\d+)_", r"transformer/\1/"),
    (r"ffn/hidden", "linear1"),
    (r"ffn/out", "linear2"),
    (r"/hidden/", "/0/"),
    (r"(?<=[yr])/out/", "/2/"),
    (r"(kernel|scale|(?<=/)embedding)$", "weight"),
    (r"in_proj/", "self_attn/in_proj_"),
    (r"out_proj", "self_attn/out_proj"),
    (r"encoder_", "encoder/"),
    (r"_(\d+)|/", lambda match: f".{match[1] or ''}"),
)
AUTOENCODER: Renames = ((r"^(en|de)coder/", ""), (r"kernel$", "weight"), (r"scale$", "gamma"), (r"/", "."))

_CONSTANTS = re.compile(r"place_head\.(cell_origin|cell_mask|sub_cell_centre|offset_bound)|\w+\.mask")
_PROBE = "visibility_probe."  # A training aid behind a stop-gradient, which affects no other weight.


def rename(name: str, renames: Renames) -> str:
    """Returns `name` after each of the `renames` has been applied in turn."""
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def _names(path: str, layers: int, renames: Renames) -> list[str]:
    """Returns the PyTorch name of the leaf at `path`, or one for each layer if the leaf is stacked over layers."""
    name = rename(path, renames)
    return [name.replace(".", f".{n}.", 1) for n in range(layers)] if path.startswith("blocks/") else [name]


def _layout(path: str, shape: tuple[int, ...], patch: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the PyTorch shape of one layer's part of a leaf, and the transpose from there to Flax's axis order."""
    shape = tuple(map(int, shape[1:] if path.startswith("blocks/") else shape))
    if path == "patch_embedding/kernel":
        return (shape[1], shape[0] // patch**2, 1, patch, patch), (2, 3, 4, 1, 0)
    if path == "state_injector/proj/kernel":
        return (shape[1], shape[0], 1, 1), (2, 3, 1, 0)
    if path.endswith("kernel"):
        return (shape[-1], shape[-2], *shape[:-2]), (*range(2, len(shape)), 1, 0)
    if path.endswith(("modulation", "/pos")):
        shape = (1, *shape)
    elif path.startswith(("encoder/", "decoder/")) and path.endswith("scale"):
        shape = (*shape, 1, 1) if path.endswith("norm/scale") else (*shape, 1, 1, 1)
    return shape, tuple(range(len(shape)))


def export(params: Params, patch: int = 1, renames: Renames = GENERATOR) -> dict[str, Lazy]:
    """Returns a parameter tree, or a tree of its shapes, as `Lazy` tensors with PyTorch's names and axis orders."""

    def theirs(leaf: Tensor, layer: Any, shape: tuple[int, ...], order: tuple[int, ...]) -> np.ndarray:
        return np.asarray(leaf)[layer].reshape([shape[axis] for axis in order]).transpose(np.argsort(order))

    found = {}
    for path, leaf in tensors.flat(params).items():
        shape, order = _layout(path, leaf.shape, patch)
        for layer, name in enumerate(_names(path, leaf.shape[0], renames)):
            part = layer if path.startswith("blocks/") else ...
            found[name] = Lazy(shape, leaf.dtype, functools.partial(theirs, leaf, part, shape, order))
    return found


def import_tree(found: Tensors, expected: Params, source: object, renames: Renames, patch: int = 1) -> Params:
    """Returns the tensors `found` as a tree like `expected`, whose leaves are `Lazy` and keep their dtypes.

    A missing, extra or misshapen tensor raises an error that names `source`.
    """
    if problem := tensors.mismatch(found, export(expected, patch, renames)):
        raise InputError(f"{source}: {problem}; check that the file is whole, and is the model that you mean")

    def ours(names: list[str], order: tuple[int, ...]) -> np.ndarray:
        first = np.asarray(found[names[0]]).transpose(order)
        stacked = np.empty((len(names), *first.shape), first.dtype)
        for row, name in zip(stacked, names, strict=True):
            row[...] = tensors.contiguous(np.asarray(found[name]).transpose(order))
        return stacked

    params = {}
    for path, leaf in tensors.flat(expected).items():
        names = _names(path, leaf.shape[0], renames)
        _, order = _layout(path, leaf.shape, patch)
        params[path] = Lazy(leaf.shape, found[names[0]].dtype, functools.partial(ours, names, order))
    return unflatten_dict(params, sep="/")


def import_generator(found: Tensors, expected: Params, patch: int, source: object) -> Params:
    """Returns the generator's tree from the authors' tensors, without their visibility probe."""
    kept = {name: value for name, value in found.items() if not name.startswith(_PROBE)}
    return import_tree(kept, expected, source, GENERATOR, patch)


def import_state_network(found: Tensors, expected: Params, source: object) -> Params:
    """Returns the tree of the state model, the depth head or its read-out, without the constants that are derived."""
    kept = {name: value for name, value in found.items() if not _CONSTANTS.fullmatch(name)}
    return import_tree(kept, expected, source, STATE_NETWORKS)
