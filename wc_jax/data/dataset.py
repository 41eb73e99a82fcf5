"""A training set on disk. Its clips are stored in parts, each a TFDS data set of ArrayRecord files for a few rounds."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grain
import jax

from wc_jax import formats
from wc_jax.data.clips import Clip, MemorySearch
from wc_jax.data.index import Index
from wc_jax.data.records import Records
from wc_jax.errors import InputError
from wc_jax.game import Game
from wc_jax.game.clock import Clock
from wc_jax.models.autoencoders.autoencoder import Autoencoder, AutoencoderConfig
from wc_jax.system import machine
from wc_jax.weights import bundle

MANIFEST = "dataset.json"
TRAIN = "train"
HELD_OUT = "held_out"
_OPENING_THREADS = 32  # On a bucket, each file that is opened waits for a round trip.


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The contents of `dataset.json`: what a finished training set was made from, and which parts it has."""

    game: Game
    autoencoder: AutoencoderConfig
    autoencoder_hash: str
    recordings_hash: str
    memory: MemorySearch
    depth: bool  # Whether the clips store depth.
    parts: dict[str, tuple[str, ...]]  # Folder names, by split.
    skipped: dict[str, int]  # How many rounds, recordings or clips were left out, by reason.
    trained_on: tuple[str, ...] = ()  # `Recordings.play_hash` of each training round.
    files_hash: str = ""  # Of all files that were read. It is empty if some part has no record of them.

    @property
    def clock(self) -> Clock:
        """How the set's clips and memory blocks divide time."""
        return Clock(self.game.fps, self.autoencoder.video_per_latent, self.memory.block)


def has_clips(part: Path) -> bool:
    """Returns whether a part's folder holds a TFDS data set. It does not if all its clips were skipped."""
    return (part / "dataset_info.json").is_file()


def _index_of(part: Path) -> Index:
    if not has_clips(part):
        raise InputError(f"{part}: is missing; run `wc-jax prepare` again to restore it")
    return Index.load(part)


class _InMemory:
    """Clips that are kept once they have been read. Reading takes three times as long as all else in the loader."""

    def __init__(self, clips: grain.MapDataset) -> None:
        self._clips = clips
        self._read: dict[int, Clip] = {}

    def __len__(self) -> int:
        return len(self._clips)

    def __getitem__(self, index: int) -> Clip:
        if index not in self._read:
            self._read[index] = self._clips[index]
        return self._read[index]


def _fits_in_memory(clips: grain.MapDataset) -> bool:
    """Returns whether a third of this host's memory would hold a copy of `clips` for each of its cores."""
    size = len(clips) * sum({id(x): x.nbytes for x in jax.tree.leaves(clips[0])}.values())  # Stills may be the latents.
    return 3 * size * machine.usable_cores() < machine.memory_bytes()


@dataclasses.dataclass(frozen=True)
class Split:
    """The training or the held-out clips of a training set, with their index in the same order."""

    clips: grain.MapDataset
    index: Index


@dataclasses.dataclass(frozen=True)
class TrainingSet:
    """A finished training set, with the autoencoder that made its latents."""

    root: Path
    manifest: Manifest
    autoencoder: Autoencoder
    _splits: dict[str, Split] = dataclasses.field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def open(cls, root: Path) -> "TrainingSet":
        """Opens the training set in `root`, and checks that its autoencoder is the one that the manifest names."""
        if not (root / MANIFEST).is_file():
            raise InputError(f"{root}: not a finished training set (no {MANIFEST}); make one with `wc-jax prepare`")
        manifest = formats.read(root / MANIFEST, "training_set", Manifest)
        autoencoder = bundle.load_autoencoder(root, manifest.autoencoder)
        if autoencoder.fingerprint != manifest.autoencoder_hash:
            raise InputError(f"{root}: its autoencoder is not the one that made its latents; prepare the set again")
        return cls(root, manifest, autoencoder)

    @property
    def hashes(self) -> dict[str, str]:
        """The hashes of the recordings and the autoencoder that the set was made from."""
        manifest = self.manifest
        files = {"files": manifest.files_hash} if manifest.files_hash else {}
        return {"recordings": manifest.recordings_hash, "autoencoder": manifest.autoencoder_hash} | files

    def split(self, split: str) -> Split:
        """Returns the split `TRAIN` or `HELD_OUT`. Its clips are read on demand, and those of a small one are kept."""
        if split not in self._splits:
            self._splits[split] = self._open(split)
        return self._splits[split]

    def _open(self, split: str) -> Split:
        if not self.manifest.parts.get(split):
            raise InputError(f"{self.root}: has no {split} clips; record more matches and prepare them")
        parts = [self.root / name for name in self.manifest.parts[split]]
        with ThreadPoolExecutor(_OPENING_THREADS) as threads:
            indices = list(threads.map(_index_of, parts))
        clips = grain.MapDataset.source(Records(parts, [len(index.pairs) for index in indices])).map(Clip.from_record)
        if _fits_in_memory(clips):
            clips = grain.MapDataset.source(_InMemory(clips))
        return Split(clips, Index.join(indices))
