"""Writing one part of a training set, as a TFDS data set of ArrayRecord files."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import tensorflow_datasets as tfds
from jaxtyping import PyTree

from wc_jax.data.clips import Clip
from wc_jax.data.index import Index

tfds.disable_progress_bar()


def _features(tree: PyTree) -> PyTree:
    """Returns the TFDS features that describe nested dicts of arrays."""
    if isinstance(tree, dict):
        return tfds.features.FeaturesDict({name: _features(value) for name, value in tree.items()})
    return tfds.features.Tensor(shape=tree.shape, dtype=tree.dtype, encoding="bytes")


class WorldcastClips(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Clips of multiplayer rounds: latents, controls, player states, visibility and map depth."""

    name = "worldcast_clips"
    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, example: Clip, clips: Iterable[tuple[int, Clip]], data_dir: Path) -> None:
        self._example = example
        self._clips = clips
        super().__init__(data_dir=data_dir, file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        features = _features(self._example.to_record())
        return tfds.core.DatasetInfo(builder=self, description=self.__doc__, features=features, disable_shuffling=True)

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Iterator]:
        return {"clips": self._generate_examples()}

    def _generate_examples(self) -> Iterator[tuple[int, dict]]:
        return ((key, clip.to_record()) for key, clip in self._clips)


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
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=1))
    Index.join(rows).save(Path(builder.data_dir))
    return Path(builder.data_dir)
