"""Opens a run's data, and hands it to the right trainer."""

import tempfile
from pathlib import Path

from data_pipeline.dataset import TrainingSet
from wc_jax.cli import heads, sources, stage
from wc_jax.cli.prepare import prepare
from wc_jax.errors import InputError
from wc_jax.training.config import HeadsRunConfig, StageConfig
from wc_jax.weights import bundle


def _open_data(name: str, scratch: Path) -> TrainingSet:
    if not name:
        raise InputError("config.data: no training set is named; make one with `wc-jax prepare` and pass its folder")
    if name == bundle.ROUNDS or sources.on_hub(name):  # A few rounds, which are quick to prepare each time.
        prepare(name, scratch)
        return TrainingSet.open(scratch)
    return TrainingSet.open(bundle.locate(name))


def run(config: StageConfig | HeadsRunConfig, workdir: Path) -> None:
    """Trains into `workdir`, or goes on from its last checkpoint."""
    with tempfile.TemporaryDirectory() as scratch:
        data = _open_data(config.data, Path(scratch))
        if isinstance(config, HeadsRunConfig):
            heads.train(config, workdir, data)
        else:
            stage.train(config, workdir, data)
