"""Times training steps by running the scripts in `experiments/` on synthetic data, as processes of their own."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from wc_jax.errors import InputError
from wc_jax.system.paths import EXPERIMENTS, script_path
from wc_jax.training.runs import log

_RECIPES = {
    "doom": {2: "stage2.py:doom", 4: "stage4.py:doom"},
    "mini": {2: "stage2.py:mini", 4: "stage4.py:mini"},
    "paper": {2: "stage2s.py:paper_lora", 4: "stage4.py:paper_lora"},
}
_STEPS = 10  # Between two rows of the log. The student's updates in stage 4 divide it.


def command(stage: int, recipe: str, workdir: Path, **settings: object) -> list[str]:
    """Returns the command that trains a `recipe` on synthetic data, with neither validation nor samples."""
    settings = {"data": "synthetic", "validate_every": 0, "sample_every": 0} | settings
    options = [f"--config={EXPERIMENTS}/configs/{recipe}", f"--workdir={workdir}"]
    return [sys.executable, str(script_path(stage)), *options, *(f"--config.{k}={x}" for k, x in settings.items())]


def wait_for_rows(script: subprocess.Popen, workdir: Path, count: int) -> list[dict]:
    """Returns a run's log once it has `count` rows, or fewer if the `script` ends first."""
    while script.poll() is None and len(log.read_rows(workdir)) < count:
        time.sleep(0.005 * count)
    return log.read_rows(workdir)


def training_steps(preset: str) -> Iterator[dict]:
    """Yields the time of a step of stages 2 and 4, with loader and optimizer, if the `preset` has recipes for them."""
    if preset not in _RECIPES or not EXPERIMENTS.is_dir():
        yield {"stage2_step_ms": None, "stage4_step_ms": None}
        return
    for stage, recipe in _RECIPES[preset].items():
        with tempfile.TemporaryDirectory() as scratch:
            run = Path(scratch) / "run"
            with subprocess.Popen(command(stage, recipe, run, log_every=_STEPS), stdout=subprocess.DEVNULL) as script:
                try:
                    rows = wait_for_rows(script, run, 2)  # The first has the warm-up.
                finally:
                    script.kill()
        if len(rows) < 2:
            raise InputError(f"--parts training: {recipe} stopped with the error above; mend that, or leave it out")
        figures = {"recipe": recipe, "step_ms": 1e3 * rows[1]["step_seconds"], "tflops": rows[1]["tflops_per_device"]}
        yield {f"stage{stage}_{key}": value for key, value in figures.items()}
