"""Loads and checks the bundles from which a stage starts, and puts their weights on the devices."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from wc_jax.arrays import Params
from wc_jax.data.dataset import TrainingSet
from wc_jax.errors import InputError
from wc_jax.models import presets
from wc_jax.models.gathering import cast_matrices
from wc_jax.models.spec import ModelConfig, ModelSpec
from wc_jax.parallel.pod import Pod
from wc_jax.training import config_files
from wc_jax.training.config import SYNTHETIC, DistillConfig, StageConfig
from wc_jax.training.feeding import stand_ins
from wc_jax.training.parameters import warm_start
from wc_jax.weights import bundle, sources, tensors
from wc_jax.weights.bundle import Bundle

_STARTS_FROM = {1: (1,), 2: (1, 2), 3: (2, 3), 4: (3, 4)}


def load_parent(config: StageConfig, role: str, **options: Any) -> Bundle:
    """Returns the bundle that `config` names as its `init`, `teacher` or `critic`. `options` go to `sources.model`."""
    name = getattr(config, role)
    stages = _STARTS_FROM[config.stage] if role == "init" else (2,)
    if not name:
        raise InputError(f"config.{role}: no bundle is named; pass the `model` folder of a stage-{stages[0]} run")
    if role == "init":
        parent = warm_start.load_init(name, config.stage, has_scene=config.model.generator.ray_hidden > 0, **options)
    else:
        parent = bundle.load(sources.model(name, stages=("2", "2s"), **options))
    warm_start.require_stage(name, parent, role, stages)
    return parent


def _checked(config: StageConfig, role: str, parent: Bundle, data: TrainingSet) -> Bundle:
    """Returns the `parent` for `role`, or raises an error if its game or its autoencoder is not that of `data`."""
    name = getattr(config, role)
    if parent.spec.generator.control_hidden:  # A bare backbone knows no game.
        parent.require_game(f"config.{role}: {name}", data.manifest.game, config.data)
    if config.data != SYNTHETIC and parent.autoencoder.fingerprint != data.manifest.autoencoder_hash:
        raise InputError(
            f"config.{role}: {name} has another autoencoder than {config.data}; "
            f"prepare the data with `--autoencoder {name}`, or name a bundle that was trained on it"
        )
    return parent


def _stand_in(spec: ModelSpec, data: TrainingSet, params: Params) -> Bundle:
    """Returns a bundle with a made-up prompt. The modules that `params` lacks will be initialised at random."""
    return Bundle(spec, params, data.autoencoder, stand_ins.prompt(spec.generator))


def _assumed(config: StageConfig, role: str, spec: ModelSpec) -> ModelSpec:
    """Returns the spec that a rehearsal assumes for a teacher or a critic: the real one, if that is known."""
    name = getattr(config, role)
    model: ModelConfig = spec
    if bundle.is_bundle(name):
        model = load_parent(config, role).spec
    elif name == config_files.published("2"):
        generator = dataclasses.replace(spec.generator, signal_hidden=0, ray_hidden=0)
        model = dataclasses.replace(presets.PAPER_NOSCENE, generator=generator)
    return dataclasses.replace(spec, stage=2, generator=model.generator, conditioning=model.conditioning)


def load_parents(
    config: StageConfig, spec: ModelSpec, data: TrainingSet, init: Bundle | None, *, rehearsal: bool
) -> dict[str, Bundle]:
    """Returns the starting bundles by role. A rehearsal has only their shapes, and synthetic data needs none."""
    roles = {}
    trains_part = config.lora.rank or config.frozen
    if config.init or trains_part or spec.distilled or not spec.generator.from_scratch or spec.generator.text_dim:
        roles["init"] = spec
    if isinstance(config, DistillConfig):
        for role in ("teacher", "critic") if config.critic else ("teacher",):
            roles[role] = _assumed(config, role, spec) if rehearsal else dataclasses.replace(spec, stage=2)
    parents = {}
    for role, assumed in roles.items():
        if rehearsal:
            parents[role] = _stand_in(assumed, data, assumed.param_shapes())
        elif config.data == SYNTHETIC and not getattr(config, role):
            parents[role] = _stand_in(assumed, data, {})
        else:
            parents[role] = _checked(config, role, init if init and role == "init" else load_parent(config, role), data)
        if role == "init":
            warm_start.require_sizes(config.init, parents[role], spec)
    return parents


def on_devices(pod: Pod, parent: Bundle, seed: int, choose: Callable[[Params], Params]) -> Params:
    """Places the weights that `choose` takes of a `parent`, with matrices in the type of their products.

    They are cast one by one on the host. A parent without weights, as on synthetic data, gets random ones.
    """
    dtype = parent.spec.generator.dtype

    def random_weights() -> Params:
        return cast_matrices(choose(warm_start.fill(parent.spec, seed, {})), dtype)

    if not parent.params:
        return pod.jit(random_weights, layout=None)()
    chosen = choose(parent.params)
    narrow = jax.eval_shape(functools.partial(cast_matrices, dtype=dtype), chosen)
    return pod.place(jax.tree.map(lambda x, like: tensors.cast(x, like.dtype), chosen, narrow))
