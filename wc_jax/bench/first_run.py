"""The last check of `first_hour`: stage 4's own script, from bundles on disk, through SIGTERM and a restart to a model.

    python -m wc_jax.bench.first_run paper_lora

The bundles have random weights. At the paper's size they and the result take 50 GB of the current folder for a while.
"""

import dataclasses
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

from wc_jax.arrays import tree_bytes
from wc_jax.bench import scripts
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.random_weights import random_params
from wc_jax.system.files import require_space
from wc_jax.system.paths import EXPERIMENTS
from wc_jax.training import config_files
from wc_jax.training.config import StageConfig
from wc_jax.training.feeding import stand_ins
from wc_jax.training.runs import log
from wc_jax.weights import bundle

_STEPS = 12


def _write_parents(folder: Path, config: StageConfig) -> None:
    """Writes a student and a teacher of the config's size into `folder`."""
    spec = stand_ins.assumed_spec(config)
    sizes = spec.generator
    shapes = spec.param_shapes()
    require_space({folder: 5 * tree_bytes(shapes) // 2})
    codec = stand_ins.GAMES[config.synthetic_game][1]
    autoencoder = Autoencoder(codec, random_params(codec.param_shapes()))
    params = random_params(shapes, sizes.dtype)
    for role, stage in ("init", 3), ("teacher", 2):
        parent = dataclasses.replace(spec, stage=stage)  # type: ignore[arg-type]
        bundle.save(folder / role, bundle.Bundle(parent, params, autoencoder, stand_ins.prompt(sizes)))


def main(preset: str, folder: Path) -> str:
    """Distils in `folder`, and returns a line of figures. It raises an error if anything goes wrong."""
    recipe = f"stage4.py:{preset}"
    config = config_files.read_config([f"--config={EXPERIMENTS}/configs/{recipe}"])
    assert isinstance(config, StageConfig)
    _write_parents(folder, config)
    run = folder / "run"
    parents = {role: folder / role for role in ("init", "teacher")}
    command = scripts.command(4, recipe, run, **parents, steps=_STEPS, log_every=1, checkpoint_every=_STEPS)

    with subprocess.Popen(command) as first:
        scripts.wait_for_rows(first, run, 1)
        first.terminate()
    if first.returncode != 143:
        sys.exit(f"error: the run ended with status {first.returncode}, and did not save on SIGTERM")
    saved = log.read_rows(run)[-1]
    subprocess.run(command, check=True)
    rows = log.read_rows(run)
    if saved not in rows or bundle.load(run / "model").provenance["steps"] != _STEPS:
        sys.exit("error: the run did not go on from its checkpoint to a model")
    seconds = np.median([row["step_seconds"] for row in rows])
    return f"step_seconds {seconds:.3g}, save_seconds {saved['save_seconds']:.3g}, resumed at step {saved['step']}"


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # The script needs the accelerators.
    with tempfile.TemporaryDirectory(prefix="first_run-", dir=".") as scratch:
        print("=", main(sys.argv[1], Path(scratch).resolve()))
