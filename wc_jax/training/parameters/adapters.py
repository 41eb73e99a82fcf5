"""Training part of a generator: frozen modules, and low-rank adapters (LoRA) on its layers' matrices.

A run's state holds only what trains. The rest is its base, which every step is given and none changes. It has no
gradients, optimizer state, EMA or checkpoints, and its matrices are held in the type of their products.
"""

import dataclasses
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from wc_jax.arrays import Params
from wc_jax.errors import InputError
from wc_jax.models.gathering import MATRIX_MODULES
from wc_jax.models.lora import Adapted
from wc_jax.training.config import StageConfig

Path = tuple[str, ...]
FACTORS = "lora_down", "lora_up"


def union(base: Params, trained: Params) -> Params:
    """Returns the weights of both trees in one, without copying any."""
    return unflatten_dict(flatten_dict(base) | flatten_dict(trained))


def joined(base: Params, trained: Params) -> Params:
    """Returns the weights of a whole generator as its layers take them, with each adapter on its matrix."""
    if not base:
        return trained
    flat = flatten_dict(base) | flatten_dict(trained)
    for module in {path[:-1] for path in flat if path[-1] in FACTORS}:
        flat[*module, "kernel"] = Adapted(*(flat.pop((*module, name)) for name in ("kernel", *FACTORS)))
    return unflatten_dict(flat)


def _named(key: str, names: Iterable[str], paths: Iterable[Path]) -> set[Path]:
    """Returns the `paths` that lie in any of the modules `names`, which are written with slashes."""
    found = set()
    for name in names:
        prefix = tuple(name.split("/"))
        if not (own := {path for path in paths if path[: len(prefix)] == prefix}):
            known = ", ".join(sorted({path[0] for path in paths}))
            raise InputError(f"config.{key}: the generator has no {name!r}; name one of {known}, or a path within one")
        found |= own
    return found


@dataclasses.dataclass(frozen=True)
class Partition:
    """Which of a generator's weights are frozen, and which of those have adapters."""

    frozen: frozenset[Path]
    adapted: frozenset[Path]
    rank: int

    @classmethod
    def of(cls, config: StageConfig, shapes: Params, parent: Params) -> "Partition":
        """Returns the partition of weights of these `shapes`. Any that a `parent` with weights lacks always train."""
        own = flatten_dict(shapes)
        inherited = flatten_dict(parent or shapes)
        old = {path for path, x in own.items() if path in inherited and inherited[path].shape == x.shape}
        kept = old & _named("frozen", config.frozen, own)
        adapted = set()
        if config.lora.rank:
            rest = old - _named("lora.also_trains", config.lora.also_trains, own)
            adapted = {path for path in rest - kept if path[-1] == "kernel" and path[1] in MATRIX_MODULES}
            kept |= rest
        if len(kept) == len(own) and not adapted:
            raise InputError("config.frozen: leaves nothing to train; name fewer modules")
        return cls(frozenset(kept), frozenset(adapted), config.lora.rank)

    def base(self, params: Params) -> Params:
        """Returns the frozen part of `params`."""
        return unflatten_dict({path: x for path, x in flatten_dict(params).items() if path in self.frozen})

    def rest(self, params: Params) -> Params:
        """Returns the other part."""
        return unflatten_dict({path: x for path, x in flatten_dict(params).items() if path not in self.frozen})

    def trained(self, params: Params, seed: int) -> Params:
        """Returns the `rest` of a whole generator's `params`, with new adapters that change nothing yet."""
        flat = flatten_dict(params)
        factors = {}
        for number, path in enumerate(sorted(self.adapted)):
            layers, inputs, outputs = flat[path].shape
            key = jax.random.fold_in(jax.random.key(seed), number)
            factors[*path[:-1], "lora_down"] = jax.random.normal(key, (layers, inputs, self.rank)) * inputs**-0.5
            factors[*path[:-1], "lora_up"] = jnp.zeros((layers, self.rank, outputs))
        return union(unflatten_dict(factors), self.rest(params))


def separated(params: Params) -> tuple[Params, Params]:
    """Returns a generator's ordinary weights, and its adapters' factors."""
    flat = flatten_dict(params)
    factors = {path: flat.pop(path) for path in list(flat) if path[-1] in FACTORS}
    return unflatten_dict(flat), unflatten_dict(factors)
