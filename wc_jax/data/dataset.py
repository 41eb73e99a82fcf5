"""A training set on disk: clips in TFDS data sets of ArrayRecord files, one for each group of matches."""

import dataclasses
from pathlib import Path

import grain
import tensorflow_datasets as tfds

from wc_jax import formats
from wc_jax.data.clips import Clip, MemorySearch
from wc_jax.data.index import Index
from wc_jax.errors import InputError
from wc_jax.game import Game
from wc_jax.models.autoencoders.autoencoder import Autoencoder, AutoencoderConfig
from wc_jax.weights import bundle

MANIFEST = "dataset.json"
TRAIN = "train"
HELD_OUT = "held_out"


@dataclasses.dataclass(frozen=True)
class Manifest:
    game: Game
    autoencoder: AutoencoderConfig
    autoencoder_hash: str
    recordings_hash: str
    memory: MemorySearch
    depth: bool  # Whether the clips have it.
    parts: dict[str, tuple[str, ...]]  # Folder names, by split.
    skipped: dict[str, int]  # By reason.


def has_clips(part: Path) -> bool:
    return (part / "dataset_info.json").is_file()


@dataclasses.dataclass(frozen=True)
class Split:
    clips: grain.MapDataset
    index: Index


@dataclasses.dataclass(frozen=True)
class TrainingSet:
    root: Path
    manifest: Manifest
    autoencoder: Autoencoder

    @classmethod
    def open(cls, root: Path) -> "TrainingSet":
        if not (root / MANIFEST).is_file():
            raise InputError(f"{root}: not a finished training set (no {MANIFEST}); make one with `wc-jax prepare`")
        manifest = formats.read(root / MANIFEST, "training_set", Manifest)
        autoencoder = bundle.load_autoencoder(root, manifest.autoencoder)
        if autoencoder.fingerprint != manifest.autoencoder_hash:
            raise InputError(f"{root}: its autoencoder is not the one that made its latents; prepare the set again")
        return cls(root, manifest, autoencoder)

    @property
    def hashes(self) -> dict[str, str]:
        return {"recordings": self.manifest.recordings_hash, "autoencoder": self.manifest.autoencoder_hash}

    def split(self, split: str) -> Split:
        if not self.manifest.parts.get(split):
            raise InputError(f"{self.root}: has no {split} clips; record more matches and prepare them")
        parts = []
        for name in self.manifest.parts[split]:
            if not has_clips(self.root / name):
                raise InputError(f"{self.root / name}: is missing; run `wc-jax prepare` again to restore it")
            source = tfds.builder_from_directory(self.root / name).as_data_source(split="clips")
            parts.append(grain.MapDataset.source(source))
        index = Index.join([Index.load(self.root / name) for name in self.manifest.parts[split]])
        return Split(grain.MapDataset.concatenate(parts).map(Clip.from_record), index)
