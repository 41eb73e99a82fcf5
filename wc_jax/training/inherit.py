"""Starting weights: whether a bundle fits a run, and filling in the modules that the run adds."""

import dataclasses

import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from wc_jax.errors import InputError
from wc_jax.files import differences
from wc_jax.models.layers import Params
from wc_jax.spec import ModelSpec
from wc_jax.weights.bundle import Bundle

_ADDED = {
    "control_hidden": ("control_history", "weapon_dim", "adaln_rank"),
    "injector_hidden": ("injector_block", "field_downsample"),
    "state_hidden": ("injector_block",),
    "signal_hidden": (),
    "ray_hidden": ("ray_features", "ray_feature_std", "ray_details", "ray_plan"),
    "body_hidden": (),
}
"""The width of each module that a stage may add, and that module's other settings."""

_FREE = ("from_scratch", "dtype", "remat", "unroll")


def require_stage(name: str, found: Bundle, role: str, stages: tuple[int, ...]) -> None:
    if found.spec.stage not in stages:
        wanted = " or ".join(map(str, stages))
        raise InputError(f"config.{role}: {name} is from stage {found.spec.stage}; name a bundle from stage {wanted}")


def require_sizes(name: str, found: Bundle, spec: ModelSpec) -> None:
    """A module may be new as a whole. Nothing else may differ."""
    theirs, ours = dataclasses.asdict(found.spec.generator), dataclasses.asdict(spec.generator)
    added = [width for width in _ADDED if not theirs[width] and (ours[width] or width != "state_hidden")]
    new = [key for width in added for key in (width, *_ADDED[width])]
    new += ["views", "side_by_side"] * (theirs["views"] == 1)
    if changes := differences(theirs | {key: ours[key] for key in (*new, *_FREE)}, ours):
        raise InputError(f"config.init: in {name}, {changes}; use its preset, or set config.model.generator to match")


def as_float32(params: Params) -> Params:
    """Released weights are bfloat16, in which small updates would be lost."""
    return jax.tree.map(lambda x: x.astype("float32"), params)


def fill(spec: ModelSpec, seed: int, inherited: Params) -> Params:
    """The inherited modules, and fresh ones for the rest. Under `jit`, only those are initialised."""
    return unflatten_dict(flatten_dict(spec.init_params(jax.random.key(seed))) | flatten_dict(as_float32(inherited)))
