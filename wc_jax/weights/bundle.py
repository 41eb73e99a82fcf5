"""Saves and loads bundles. A bundle is a folder of safetensors files, with one JSON file that says how to run them."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np

from wc_jax import formats
from wc_jax.arrays import Array
from wc_jax.errors import InputError
from wc_jax.files import atomic_write, differences
from wc_jax.game import Game
from wc_jax.models.autoencoders.autoencoder import Autoencoder, AutoencoderConfig
from wc_jax.models.layers import Params
from wc_jax.paths import local_path
from wc_jax.spec import ModelSpec
from wc_jax.weights import tensors

SHIPPED = Path(__file__).parents[1] / "shipped"
DEFAULT = "shipped:stage4"
ROUNDS = "shipped:rounds"
_MANIFEST = "bundle.json"
STATE = "state"  # The folder within a bundle that holds its own state bundle.
AUTOENCODER = "autoencoder.safetensors"


@dataclasses.dataclass(frozen=True)
class _Manifest:
    model: ModelSpec
    autoencoder: AutoencoderConfig
    provenance: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Bundle:
    """A generator with all that it needs to run: its spec, its weights, its autoencoder and any prompt embedding."""

    spec: ModelSpec
    params: Params
    autoencoder: Autoencoder
    prompt: Array | None = None  # [1, text_len, text_dim]
    provenance: dict[str, Any] = dataclasses.field(default_factory=dict)
    state: Path | None = None  # The folder of its own state bundle, if it has one. Saving copies it.

    def require_game(self, name: object, game: Game, data: object) -> None:
        """Raises an error unless the model is for `game`. `name` and `data` name both sides in the message."""
        knows_maps = self.spec.generator.map_cells or self.spec.conditioning.ray_anchor != "window"
        if changes := differences(self.spec.game.as_learnt(), game.as_learnt(), () if knows_maps else ("maps",)):
            raise InputError(f"{name}: is for another game than {data} ({changes}); use a bundle and data of one game")


def locate(name: str | Path) -> Path:
    """Returns the folder that `name` stands for. It is a path, or `shipped:NAME` for a folder inside the package."""
    text = str(name)
    return SHIPPED / text.removeprefix("shipped:") if text.startswith("shipped:") else local_path(text)


def save_autoencoder(folder: Path, autoencoder: Autoencoder) -> None:
    """Writes the autoencoder's weights into `folder`, atomically."""
    with atomic_write(folder / AUTOENCODER) as draft:
        tensors.save(draft, autoencoder.params)


def load_autoencoder(folder: Path, config: AutoencoderConfig) -> Autoencoder:
    """Returns the autoencoder of `config` with the weights in `folder`."""
    return Autoencoder(config, tensors.load(folder / AUTOENCODER, config.param_shapes()))


def write(folder: Path, bundle: Bundle) -> None:
    """Writes the files of `bundle` straight into `folder`. Unlike `save`, it is not atomic."""
    manifest = _Manifest(bundle.spec, bundle.autoencoder.config, bundle.provenance)
    formats.write(folder / _MANIFEST, manifest)
    tensors.save(folder / "generator.safetensors", bundle.params)
    save_autoencoder(folder, bundle.autoencoder)
    if bundle.prompt is not None:
        tensors.save(folder / "prompt.safetensors", {"prompt": bundle.prompt})
    if bundle.state:
        shutil.copytree(bundle.state, folder / STATE)


def save(folder: Path, bundle: Bundle) -> None:
    """Writes `bundle` as a new folder, whole or not at all."""
    with atomic_write(folder) as draft:
        write(draft, bundle)


def is_bundle(name: str | Path) -> bool:
    """Returns whether `name` is a folder with a bundle's manifest."""
    return (locate(name) / _MANIFEST).is_file()


def load(name: str | Path) -> Bundle:
    """Loads the bundle `name` on the host, and checks its tensors against its spec."""
    folder = locate(name)
    if not is_bundle(folder):
        remedy = "name doom or a run's `model` folder, or make one with `wc-jax convert`"
        remedy = f"use {folder / 'model'}" if is_bundle(folder / "model") else remedy
        raise InputError(f"{name}: not a bundle (no {_MANIFEST}); {remedy}")
    manifest = formats.read(folder / _MANIFEST, "bundle", _Manifest)
    spec = manifest.model
    prompt = None
    if spec.generator.text_dim:
        shape = jax.ShapeDtypeStruct((1, spec.generator.text_len, spec.generator.text_dim), np.float32)
        prompt = tensors.load(folder / "prompt.safetensors", {"prompt": shape})["prompt"]
    params = tensors.load(folder / "generator.safetensors", spec.param_shapes())
    state = folder / STATE if (folder / STATE).is_dir() else None
    return Bundle(spec, params, load_autoencoder(folder, manifest.autoencoder), prompt, manifest.provenance, state)
