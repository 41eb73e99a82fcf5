"""Checks that a starting bundle fits a run, and initialises the modules that the run adds to it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from wc_jax.arrays import Params
from wc_jax.errors import InputError
from wc_jax.models.spec import ModelSpec
from wc_jax.system.files import differences
from wc_jax.training.inheritance import MODULES
from wc_jax.weights import bundle, sources
from wc_jax.weights.bundle import Bundle

_FREE = (
    "frames_per_block",
    "recall_in_order",
    "from_scratch",
    "dtype",
    "remat",
    "remat_keeps",
    "unroll",
    "splash_block",
)
_FIELD_STEM = ("state_injector", "stem", "kernel")  # [3, 3, the field's channels, hidden]


def load_init(name: str, stage: int, *, has_scene: bool, **options: Any) -> Bundle:
    """Returns the bundle from which a run of `stage` starts. Of a repository's files, it takes the most suitable.

    `options` are those of `sources.model`.
    """
    with_scene = {2: ("2", "1"), 3: ("2s", "2")} if has_scene else {}
    stages = ({1: ("1",), 2: ("1",), 3: ("2", "2s"), 4: ("3", "4")} | with_scene)[stage]
    return bundle.load(sources.model(name, stages=stages, **options))


def require_stage(name: str, parent: Bundle, role: str, stages: tuple[int, ...]) -> None:
    """Raises an error unless the bundle that a config names for `role` is from one of `stages`."""
    if parent.spec.stage not in stages:
        wanted = " or ".join(map(str, stages))
        raise InputError(f"config.{role}: {name} is from stage {parent.spec.stage}; name a bundle from stage {wanted}")


def require_sizes(name: str, parent: Bundle, spec: ModelSpec) -> None:
    """Raises an error unless `spec` is the parent's generator, perhaps with whole modules or field channels added."""
    theirs = dataclasses.asdict(parent.spec.generator)
    ours = dataclasses.asdict(spec.generator)
    added = [width for width in MODULES if not theirs[width] and (ours[width] or width != "state_hidden")]
    new = [key for width in added for key in (width, *MODULES[width])]
    if theirs["views"] == 1:
        new += ["views", "side_by_side"]
    if ours["field_channels"][: len(theirs["field_channels"])] == theirs["field_channels"]:
        new.append("field_channels")
    if changes := differences(theirs | {key: ours[key] for key in (*new, *_FREE)}, ours):
        raise InputError(f"config.init: in {name}, {changes}; use its preset, or leave those keys out")


def fill(spec: ModelSpec, seed: int, inherited: Params) -> Params:
    """Returns the `inherited` weights in float32, with fresh ones for the modules that they lack.

    Under `jit`, only those are initialised. An added channel of the field gets weights of zero, so that the model
    starts as its parent was.
    """
    fresh = flatten_dict(spec.init_params(jax.random.key(seed)))
    # Released weights are bfloat16, in which small updates would be lost.
    kept = {path: x.astype("float32") for path, x in flatten_dict(inherited).items()}
    if _FIELD_STEM in kept:
        added = fresh[_FIELD_STEM].shape[2] - kept[_FIELD_STEM].shape[2]
        kept[_FIELD_STEM] = jnp.pad(kept[_FIELD_STEM], [(0, 0), (0, 0), (0, added), (0, 0)])
    return unflatten_dict(fresh | kept)
