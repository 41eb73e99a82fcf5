"""Opens a run's data, and hands it to the right trainer."""

import tempfile
from pathlib import Path

from data_pipeline import layout
from data_pipeline.dataset import TrainingSet
from data_pipeline.memory import Search
from data_pipeline.prepare import prepare
from data_pipeline.recordings import Recordings
from wc_jax.cli import heads, stage
from wc_jax.errors import InputError
from wc_jax.training.config import HeadsRunConfig, StageConfig
from wc_jax.weights import bundle


def _open_data(name: str, scratch: Path) -> TrainingSet:
    if not name:
        raise InputError("config.data: no training set is named; make one with `wc-jax prepare` and pass its folder")
    root = bundle.locate(name)
    if root.is_relative_to(bundle.SHIPPED) and (root / layout.GAME).exists():  # Small enough to prepare each time.
        shipped = bundle.load(bundle.DEFAULT)
        prepare(Recordings.open(root), scratch, Search.of(shipped.spec), shipped.autoencoder)
        root = scratch
    return TrainingSet.open(root)


def run(config: StageConfig | HeadsRunConfig, workdir: Path) -> None:
    """Trains into `workdir`, or goes on from its last checkpoint."""
    with tempfile.TemporaryDirectory() as scratch:
        data = _open_data(config.data, Path(scratch))
        if isinstance(config, HeadsRunConfig):
            heads.train(config, workdir, data)
        else:
            stage.train(config, workdir, data)
