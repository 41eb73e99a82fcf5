"""Saves and loads bundles. A bundle is a folder of safetensors files, with one JSON file that says how to run them."""

import dataclasses
import io
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import filelock
import jax
import numpy as np
from jaxtyping import Float

from wc_jax import formats
from wc_jax.arrays import Array, Params
from wc_jax.errors import InputError
from wc_jax.game import Game
from wc_jax.models.autoencoders.autoencoder import Autoencoder, AutoencoderConfig
from wc_jax.models.extensions import field_channels
from wc_jax.models.spec import ModelSpec
from wc_jax.system.files import Record, atomic_write, differences
from wc_jax.system.paths import cache_folder, local_path
from wc_jax.weights import release, tensors

SHIPPED = Path(__file__).parents[1] / "shipped"
DEFAULT = "shipped:stage4"
ROUNDS = "shipped:rounds"
_MANIFEST = "bundle.json"
STATE = "state"  # The folder within a bundle that holds its own state bundle.
AUTOENCODER = "autoencoder.safetensors"
_GENERATOR = "generator.safetensors"
_DIGEST = "generator_digest"  # A key of the provenance.


@dataclasses.dataclass(frozen=True)
class _Manifest:
    model: ModelSpec
    autoencoder: AutoencoderConfig
    provenance: Record


@dataclasses.dataclass(frozen=True)
class Bundle:
    """A generator with all that it needs to run: its spec, its weights, its autoencoder and any prompt embedding."""

    spec: ModelSpec
    params: Params
    autoencoder: Autoencoder
    prompt: Float[Array, "1 text_len text_dim"] | None = None
    provenance: Record = dataclasses.field(default_factory=dict)
    state: Path | None = None  # The folder of its own state bundle, if it has one. Saving copies it.

    @property
    def digest(self) -> str:
        """The hash of the generator's weights. A bundle stores it, so that a run's start need not read them all."""
        return self.provenance.get(_DIGEST) or tensors.digest(self.params)

    @property
    def yaw_gain(self) -> float:
        """The factor by which the generator is told more of a live turn than the player makes.

        The released model turns less than it is told, and this is its authors' remedy. No other model has it.
        """
        return release.YAW_GAIN if self.spec.distilled and "converted_from" in self.provenance else 1.0

    def require_game(self, name: object, game: Game, data: object) -> None:
        """Raises an error unless the model is for `game`. `name` and `data` name both sides in the message."""
        knows_maps = self.spec.generator.map_cells or self.spec.conditioning.ray_anchor != "window"
        if changes := differences(self.spec.game.as_learnt(), game.as_learnt(), () if knows_maps else ("maps",)):
            raise InputError(f"{name}: is for another game than {data} ({changes}); use a bundle and data of one game")


def _shipped_at(commit: str) -> Path:
    """Returns a copy in the cache of what the package shipped at `commit`, which it takes from the clone's history."""
    folder = cache_folder() / f"shipped-{commit}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_name(f".{folder.name}.lock")):
        if not folder.exists():
            found = subprocess.run(["git", "archive", commit, "."], cwd=SHIPPED, capture_output=True, check=False)
            if found.returncode:
                raise InputError(f"shipped@{commit}: is not in the history of {SHIPPED}; use a full clone")
            with atomic_write(folder) as draft, tarfile.open(fileobj=io.BytesIO(found.stdout)) as archive:
                archive.extractall(draft, filter="data")
    return folder


def locate(name: str | Path) -> Path:
    """Returns the folder that `name` stands for. It is a path, or `shipped:NAME` for a folder inside the package.

    `shipped@COMMIT:NAME` is that folder as an earlier release had it.
    """
    if not (match := re.fullmatch(r"shipped(?:@([0-9a-f]+))?:(.*)", str(name))):
        return local_path(name)
    return (_shipped_at(match[1]) if match[1] else SHIPPED) / match[2]


def save_autoencoder(folder: Path, autoencoder: Autoencoder) -> None:
    """Writes the autoencoder's weights into `folder`, atomically."""
    with atomic_write(folder / AUTOENCODER) as draft:
        tensors.save(draft, autoencoder.params)


def load_autoencoder(folder: Path, config: AutoencoderConfig) -> Autoencoder:
    """Returns the autoencoder of `config` with the weights in `folder`."""
    return Autoencoder(config, tensors.load(folder / AUTOENCODER, config.param_shapes()))


def write(folder: Path, bundle: Bundle) -> None:
    """Writes the files of `bundle` straight into `folder`. Unlike `save`, it is not atomic."""
    folder.mkdir(exist_ok=True)
    tensors.save(folder / _GENERATOR, bundle.params)
    digest = tensors.digest(tensors.load(folder / _GENERATOR))  # `Lazy` weights can be made only once.
    provenance = bundle.provenance | {_DIGEST: digest}
    formats.write(folder / _MANIFEST, _Manifest(bundle.spec, bundle.autoencoder.config, provenance))
    save_autoencoder(folder, bundle.autoencoder)
    if bundle.prompt is not None:
        tensors.save(folder / "prompt.safetensors", {"prompt": bundle.prompt})
    if bundle.state:
        (folder / STATE).mkdir()
        for path in bundle.state.iterdir():  # Without permissions and times, which a bucket's mount may refuse.
            shutil.copyfile(path, folder / STATE / path.name)


def save(folder: Path, bundle: Bundle) -> None:
    """Writes `bundle` as a new folder, whole or not at all."""
    with atomic_write(folder) as draft:
        write(draft, bundle)


def is_bundle(name: str | Path) -> bool:
    """Returns whether `name` is a folder with a bundle's manifest."""
    return (locate(name) / _MANIFEST).is_file()


def load(name: str | Path, *, params: Params | None = None) -> Bundle:
    """Loads the bundle `name` on the host, and checks its tensors against its spec. `params` replace its weights."""
    folder = locate(name)
    if not is_bundle(folder):
        remedy = "name doom, mini or a run's `model` folder, or make one with `wc-jax convert`"
        remedy = f"use {folder / 'model'}" if is_bundle(folder / "model") else remedy
        raise InputError(f"{name}: not a bundle (no {_MANIFEST}); {remedy}")
    manifest = formats.read(folder / _MANIFEST, "bundle", _Manifest)
    spec = manifest.model
    prompt = None
    if spec.generator.text_dim:
        shape = jax.ShapeDtypeStruct((1, spec.generator.text_len, spec.generator.text_dim), np.float32)
        prompt = tensors.load(folder / "prompt.safetensors", {"prompt": shape})["prompt"]
    for key, now in field_channels.fingerprints(spec.generator.field_channels).items():
        if manifest.provenance.get(key, now) != now:
            raise InputError(
                f"{name}: the function of its {key} has changed since it was trained; restore that, or if it "
                f"computes the same, delete the entry from {_MANIFEST}"
            )
    params = params or tensors.load(folder / _GENERATOR, spec.param_shapes())
    state = folder / STATE if (folder / STATE).is_dir() else None
    return Bundle(spec, params, load_autoencoder(folder, manifest.autoencoder), prompt, manifest.provenance, state)
