"""Training runs as processes of their own, and what they leave in their folders."""

import contextlib
import json
import os
import subprocess
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp

from tests.paper import CONFIGS

NO_PRIORS = {
    f"model.generator.{key}": 0
    for key in ("map_cells", "recall_hidden", "body_image", "prior_skip", "spread_hidden", "prior_grain")
}
"""Settings for runs in which the priors do not matter, as they are slow to compile."""


def stage(number, preset, workdir, **settings):
    overrides = (f"--config.{key}={value}" for key, value in settings.items())
    return [int(str(number)[0]), f"--config={CONFIGS}/stage{number}.py:{preset}", f"--workdir={workdir}", *overrides]


def start(commands, log, **environment):
    """These runs are short, so they are compiled without optimising. Without a `log`, they write to a pipe."""
    environment = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "JAX_DEFAULT_MATMUL_PRECISION": "highest"} | environment
    with log.open("w") if log else contextlib.nullcontext(subprocess.PIPE) as file:
        command = [sys.executable, "-m", "tests.worker", json.dumps(commands)]
        return subprocess.Popen(
            command, stdout=file, stderr=subprocess.STDOUT, env=os.environ | environment, cwd=CONFIGS.parents[1]
        )


def finish(process, log, status=0):
    try:
        assert process.wait(600) == status, log.read_text()[-3000:]
    finally:
        process.kill()
    return log.read_text()


def logged(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def checkpoint(workdir, step):
    folder = workdir / "checkpoints" / str(step) / "default"
    reader = ocp.PyTreeCheckpointer()
    wanted = jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), reader.metadata(folder).item_metadata.tree)
    return reader.restore(folder, args=ocp.args.PyTreeRestore(restore_args=wanted))
