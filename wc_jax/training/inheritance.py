"""How a config file becomes the settings that run.

A value comes from the config file, unless the command line overrides it. Only two things then have a say. The parent
gives the settings that its weights depend on, and the data decide on memory and on the map's size. Neither changes a
key of `model` that the file or the command line has set. A run that is resumed keeps the settings with which it began.
"""

import dataclasses
import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from wc_jax.data.index import Index
from wc_jax.game import Game
from wc_jax.models.spec import ModelConfig
from wc_jax.parallel import hosts
from wc_jax.system.files import parse
from wc_jax.training.config import StageConfig, StateRunConfig

Config = TypeVar("Config", bound=StageConfig)

MODULES = {
    "control_hidden": ("control_history", "weapon_dim", "adaln_rank"),
    "injector_hidden": ("injector_block", "field_downsample", "field_channels"),
    "state_hidden": ("injector_block",),
    "signal_hidden": (),
    "ray_hidden": ("ray_features", "ray_feature_std", "ray_details", "ray_plan"),
    "body_hidden": (),
    "map_cells": ("image_cells", "image_channels", "recall_hidden"),
    "body_image": ("body_poses",),
    "spread_hidden": (),
    "prior_grain": (),
}
"""The width of each module that a stage may add, and that module's other settings."""

_BACKBONE = "dim", "heads", "ffn_dim", "layers", "patch", "freq_dim", "eps", "text_len", "text_dim"
_OUTPUT = "gaussian_head", "prior_skip"
_FIELD = "confidence_floor", "visibility_gate", "absolute_teams"

LEARNT = {
    **{f"generator.{key}": "dim" for key in (*_BACKBONE, *_OUTPUT)},
    **{f"generator.{key}": width for width, keys in reversed(MODULES.items()) for key in (width, *keys)},
    **{f"conditioning.{key}": "ray_hidden" for key in ("ray_anchor", "ray_unit")},
    **{f"conditioning.field.{key}": "injector_hidden" for key in _FIELD},
}
"""Each key of `model` that weights depend on, with the width of the module whose weights those are."""

_MAP_WIDTH = 20  # The width of a map, in bodies, for which a preset's `map_cells` are meant.
_LARGEST_MAP = 8  # As a multiple of that.


class Request(NamedTuple):
    """A config as it was asked for."""

    config: StageConfig | StateRunConfig
    typed: tuple[str, ...] = ()  # The keys that the command line has set.
    open: tuple[str, ...] = ()  # The keys of `LEARNT` that nobody has set.


def _changed(config: Config, wanted: dict[str, object], reason: str) -> Config:
    """Returns `config` with the `wanted` values, and says which of them are new."""
    own = flatten_dict(dataclasses.asdict(config), sep=".")
    for key, value in wanted.items():
        if value != own[key]:
            hosts.say(f"{key} is {value!r}, {reason}.")
    return parse(unflatten_dict(own | wanted, sep="."), type(config), "config")


def from_parent(config: Config, open_keys: Sequence[str], parent: ModelConfig) -> Config:
    """Returns `config` with the `parent`'s values of the `open_keys`.

    Stages 1 to 3 add the modules that their preset has and the parent lacks. Distillation could not train them.
    """
    keys = [key for key in open_keys if config.stage == 4 or getattr(parent.generator, LEARNT[key])]
    theirs = {f"model.{key}": operator.attrgetter(key)(parent) for key in keys}
    if not theirs.get("model.generator.prior_skip", True):  # These refine the guess that it would denoise around.
        theirs |= {"model.generator.spread_hidden": 0, "model.generator.prior_grain": False}
    return _changed(config, theirs, f"as in {config.init}")


def from_data(config: Config, open_keys: Sequence[str], parent: ModelConfig | None, game: Game, index: Index) -> Config:
    """Returns `config` without memory if the training clips have none, and with a floor plan that suits their maps."""
    if not index.has_memory.any():
        wanted: dict[str, object] = {"memory.share": 0.0}
        if open_keys and not (parent and parent.sampling.bank):
            wanted["model.sampling.bank"] = 0
        config = _changed(config, wanted, f"as {config.data} has no memory blocks")
    cells = config.model.generator.map_cells
    if cells and "generator.map_cells" in open_keys and not (parent and parent.generator.map_cells):
        widest = np.ptp(index.extents(len(game.maps)), axis=1)[:, :2].max()
        times = int(np.clip(round(widest / game.body_width / _MAP_WIDTH), 1, _LARGEST_MAP))
        config = _changed(config, {"model.generator.map_cells": times * cells}, "for the size of the maps")
    return config
