"""A training set on disk: clips in TFDS data sets of ArrayRecord files, one for each group of matches."""

import dataclasses
import itertools
import typing
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import grain
import tensorflow_datasets as tfds

from data_pipeline.clips import Clip
from data_pipeline.index import Index
from data_pipeline.memory import Search
from wc_jax.errors import InputError
from wc_jax.files import read_json
from wc_jax.game import Game
from wc_jax.models.autoencoder import Autoencoder, AutoencoderConfig
from wc_jax.weights import bundle

FORMAT = 1
MANIFEST = "dataset.json"
TRAIN, HELD_OUT = "train", "held_out"

tfds.core.utils.gcs_utils._is_gcs_disabled = True  # TFDS would otherwise look for the data set in its own bucket.
tfds.disable_progress_bar()


@dataclasses.dataclass(frozen=True)
class Manifest:
    game: Game
    autoencoder: AutoencoderConfig
    autoencoder_hash: str
    recordings_hash: str
    memory: Search
    depth: bool  # Whether the clips have it.
    parts: dict[str, tuple[str, ...]]  # Folder names, by split.
    skipped: dict[str, int]  # By reason.


def _record(clip: Clip) -> dict[str, Any]:
    return dataclasses.asdict(clip, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None})


def _features(tree: Any) -> Any:
    if isinstance(tree, dict):
        return tfds.features.FeaturesDict({name: _features(value) for name, value in tree.items()})
    return tfds.features.Tensor(shape=tree.shape, dtype=tree.dtype, encoding="bytes")


def _rebuild(kind: Any, tree: Any) -> Any:
    """Turns nested dicts back into the dataclass `kind`."""
    if not isinstance(tree, Mapping):
        return tree
    kind = (typing.get_args(kind) or [kind])[0]  # The X of an optional X.
    return kind(
        **{
            field.name: _rebuild(field.type, tree[field.name])
            for field in dataclasses.fields(kind)
            if field.name in tree
        }
    )


class WorldcastClips(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Clips of multiplayer rounds: latents, controls, player states, visibility and map depth."""

    name = "worldcast_clips"
    VERSION = tfds.core.Version(f"{FORMAT}.0.0")

    def __init__(self, example: Clip, clips: Iterable[tuple[int, Clip]], data_dir: Path) -> None:
        self._example, self._clips = example, clips
        super().__init__(data_dir=data_dir, file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        features = _features(_record(self._example))
        return tfds.core.DatasetInfo(builder=self, description=self.__doc__, features=features, disable_shuffling=True)

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Iterator]:
        return {"clips": self._generate_examples()}

    def _generate_examples(self) -> Iterator[tuple[int, dict]]:
        return ((key, _record(clip)) for key, clip in self._clips)


def write_part(scratch: Path, rounds: Iterable[list[Clip]], count: int) -> Path:
    """Writes the clips of up to `count` rounds as one TFDS data set, and returns its folder within `scratch`."""
    rows: list[Index] = []

    def keyed() -> Iterator[tuple[int, Clip]]:
        for number, clips in enumerate(rounds):
            rows.extend(map(Index.of, clips))
            # TFDS sorts by key, holding a thousandth of the 128-bit range in memory at a time.
            yield from enumerate(clips, (number << 128) // count)

    clips = keyed()
    if (first := next(clips, None)) is None:
        return scratch
    builder = WorldcastClips(first[1], itertools.chain([first], clips), scratch)
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    Index.join(rows).save(Path(builder.data_dir))
    return Path(builder.data_dir)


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
        manifest = read_json(root / MANIFEST, Manifest, FORMAT)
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
        return Split(grain.MapDataset.concatenate(parts).map(lambda record: _rebuild(Clip, record)), index)
