"""The importer for the authors' tensors, which are named and laid out as PyTorch has them."""

import re
from collections.abc import Mapping

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from wc_jax.errors import InputError
from wc_jax.models.layers import Params
from wc_jax.weights import tensors

# From our paths to their names, applied in order. Their MLPs number the layers, activations included.
_GENERATOR = (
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
_HEADS = (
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
_CONSTANTS = re.compile(r"place_head\.(cell_origin|cell_mask|sub_cell_centre|offset_bound)|\w+\.mask")
_IGNORED = "visibility_probe."  # A training aid behind a stop-gradient, which affects no other weight.


def _names(path: str, layers: int, renames: tuple) -> list[str]:
    """Their name for one of our leaves. For a leaf stacked over layers, one name for each."""
    stacked = path.startswith("blocks/")
    for pattern, replacement in renames:
        path = re.sub(pattern, replacement, path)
    return [path.replace(".", f".{n}.", 1) for n in range(layers)] if stacked else [path]


def _layout(path: str, shape: tuple[int, ...], patch: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Their shape for one layer's leaf, and the transpose that brings its values into our order."""
    if path == "patch_embedding/kernel":
        return (shape[1], shape[0] // patch**2, 1, patch, patch), (2, 3, 4, 1, 0)
    if path == "state_injector/proj/kernel":
        return (shape[1], shape[0], 1, 1), (2, 3, 1, 0)
    if path.endswith("kernel"):
        return (shape[-1], shape[-2], *shape[:-2]), (*range(2, len(shape)), 1, 0)
    theirs = (1, *shape) if path.endswith(("modulation", "/pos")) else shape
    return theirs, tuple(range(len(theirs)))


def released_shapes(expected: Params, patch: int, renames: tuple = _GENERATOR) -> dict[str, jax.ShapeDtypeStruct]:
    """The names and shapes that the authors' file has for a tree like `expected`."""
    shapes: dict[str, jax.ShapeDtypeStruct] = {}
    for path, leaf in tensors.flat(expected).items():
        shape, _ = _layout(path, leaf.shape[path.startswith("blocks/") :], patch)
        shapes |= dict.fromkeys(_names(path, leaf.shape[0], renames), jax.ShapeDtypeStruct(shape, leaf.dtype))
    return shapes


def _import(found: Mapping[str, np.ndarray], expected: Params, patch: int, renames: tuple, source: object) -> Params:
    if problem := tensors.mismatch(found, released_shapes(expected, patch, renames)):
        raise InputError(f"{source}: {problem}; check that the file is a model of these sizes")
    params = {}
    for path, leaf in tensors.flat(expected).items():
        _, order = _layout(path, leaf.shape[path.startswith("blocks/") :], patch)
        layers = [found[name].transpose(order) for name in _names(path, leaf.shape[0], renames)]
        params[path] = np.stack(layers).reshape(leaf.shape)
    return unflatten_dict(params, sep="/")


def import_generator(found: Mapping[str, np.ndarray], expected: Params, patch: int, source: object) -> Params:
    """Our tree from their tensors. A missing, extra or misshapen tensor is an error."""
    kept = {name: value for name, value in found.items() if not name.startswith(_IGNORED)}
    return _import(kept, expected, patch, _GENERATOR, source)


def import_head(found: Mapping[str, np.ndarray], expected: Params, source: object) -> Params:
    """Likewise for the state model, or for the depth head together with its read-out. Constants are derived anew."""
    kept = {name: value for name, value in found.items() if not _CONSTANTS.fullmatch(name)}
    return _import(kept, expected, 1, _HEADS, source)
