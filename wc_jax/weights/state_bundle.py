"""Saves and loads state bundles, which hold the state model and the depth head."""

import dataclasses
from pathlib import Path

import numpy as np

from wc_jax import formats
from wc_jax.arrays import Params
from wc_jax.errors import InputError
from wc_jax.models.state.spec import StateSpec
from wc_jax.system.files import Record, atomic_write
from wc_jax.weights import tensors
from wc_jax.weights.bundle import Bundle, locate
from wc_jax.world.floor import Floor

_MANIFEST = "state.json"
_WEIGHTS = "state.safetensors"
_FLOORS = "floors.safetensors"


@dataclasses.dataclass(frozen=True)
class _Manifest:
    model: StateSpec
    autoencoder_hash: str
    provenance: Record


@dataclasses.dataclass(frozen=True)
class StateBundle:
    """The state model and the depth head, which serve any generator of the same game and autoencoder."""

    spec: StateSpec
    params: Params
    autoencoder_hash: str
    provenance: Record
    floors: Floor | None = None  # Of all maps, if the training set's players have covered them.


def save(folder: Path, made: StateBundle) -> None:
    """Writes a state bundle as a new folder, whole or not at all."""
    with atomic_write(folder) as draft:
        manifest = _Manifest(made.spec, made.autoencoder_hash, made.provenance)
        formats.write(draft / _MANIFEST, manifest)
        tensors.save(draft / _WEIGHTS, made.params)
        if made.floors:
            tensors.save(draft / _FLOORS, made.floors._asdict())


def _load_floors(path: Path, maps: int) -> Floor:
    side = max((max(x.shape[1:], default=1) for x in tensors.read(path).values()), default=1)
    shapes = Floor._make(np.empty((maps, *shape), bool) for shape in ((side, side), (2,), ()))
    return Floor(**tensors.load(path, shapes._asdict()))


def load(name: str | Path, generator: Bundle) -> StateBundle:
    """Loads a state bundle, or raises an error if its game or its autoencoder is not that of `generator`."""
    folder = locate(name)
    if not (folder / _MANIFEST).is_file():
        raise InputError(
            f"{name}: not a state bundle (no {_MANIFEST}); name the `model` folder of train_state_model.py"
        )
    manifest = formats.read(folder / _MANIFEST, "bundle", _Manifest)
    same_game = manifest.model.game.as_learnt() == generator.spec.game.as_learnt()
    if not same_game or manifest.autoencoder_hash != generator.autoencoder.fingerprint:
        raise InputError(
            f"{name}: has another game or autoencoder than the model; train one on the model's data and name it as "
            "the state model, or use recorded states with the scene off"
        )
    params = tensors.load(folder / _WEIGHTS, manifest.model.param_shapes())
    floors = _load_floors(folder / _FLOORS, len(manifest.model.game.maps)) if (folder / _FLOORS).exists() else None
    return StateBundle(manifest.model, params, manifest.autoencoder_hash, manifest.provenance, floors)
