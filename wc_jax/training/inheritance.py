"""The settings that trained weights depend on, and which a stage therefore takes from the model that it starts from."""

import dataclasses
import operator
from typing import TypeVar

from flax.traverse_util import flatten_dict, unflatten_dict

from wc_jax.files import parse
from wc_jax.spec import ModelConfig
from wc_jax.training.config import StageConfig

Config = TypeVar("Config", bound=StageConfig)

MODULES = {
    "control_hidden": ("control_history", "weapon_dim", "adaln_rank"),
    "injector_hidden": ("injector_block", "field_downsample", "field_channels"),
    "state_hidden": ("injector_block",),
    "signal_hidden": (),
    "ray_hidden": ("ray_features", "ray_feature_std", "ray_details", "ray_plan"),
    "body_hidden": (),
    "map_cells": ("image_cells", "image_channels", "recall_hidden"),
    "body_image": (),
    "spread_hidden": (),
    "prior_grain": (),
}
"""The width of each module that a stage may add, and that module's other settings."""

_BACKBONE = "dim", "heads", "ffn_dim", "layers", "patch", "freq_dim", "eps", "text_len", "text_dim", "gaussian_head"
_FIELD = "confidence_floor", "visibility_gate", "absolute_teams"

LEARNT = {
    **{f"generator.{key}": "dim" for key in _BACKBONE},
    **{f"generator.{key}": width for width, keys in reversed(MODULES.items()) for key in (width, *keys)},
    **{f"conditioning.{key}": "ray_hidden" for key in ("ray_anchor", "ray_unit")},
    **{f"conditioning.field.{key}": "injector_hidden" for key in _FIELD},
}
"""Each key of `model` that weights depend on, with the width of the module whose weights those are."""


def inherit(config: Config, parent: ModelConfig) -> tuple[Config, dict[str, object]]:
    """Returns `config` with the `parent`'s values of the keys that it `inherits`, and the values that this changed."""
    own = flatten_dict(dataclasses.asdict(config.model), sep=".")
    theirs = {
        key: operator.attrgetter(key)(parent) for key in config.inherits if getattr(parent.generator, LEARNT[key])
    }
    changed = {key: value for key, value in theirs.items() if value != own[key]}
    model = parse(unflatten_dict(own | changed, sep="."), ModelConfig, "config.model")
    return dataclasses.replace(config, model=model), changed
