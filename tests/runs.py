"""Training runs as processes of their own, and what they leave in their folders."""

import contextlib
import ipaddress
import json
import os
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.paper import CONFIGS
from tests.small import SMALL_MINI

SMALL = {f"model.generator.{key}": value for key, value in SMALL_MINI.items() if key != "dtype"}
SMALL |= {"model.generator.layers": 1, "batch_size": 4, "accumulate": 0, "val_batches": 1, "log_every": 1}
"""Settings that shrink a `mini` preset."""


def stage(number, preset, workdir, **settings):
    overrides = (f"--config.{key}={value}" for key, value in settings.items())
    return [int(str(number)[0]), f"--config={CONFIGS}/stage{number}.py:{preset}", f"--workdir={workdir}", *overrides]


def start(commands, log, **environment):
    """These runs are short, so they are compiled without optimising. Without a `log`, they write to a pipe."""
    environment = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"} | environment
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


def wait_for(condition, *processes):
    deadline = time.monotonic() + 600
    while not condition():
        assert all(process.poll() is None for process in processes)
        assert time.monotonic() < deadline, "the processes hang"
        time.sleep(0.002)


def saved_steps(workdir):
    return sorted(int(path.name) for path in workdir.glob("checkpoints/*") if path.name.isdecimal())


@contextlib.contextmanager
def two_hosts(launch, folder):
    """Yields each host's process with its log, and leaves neither running. `launch` takes a log and variables."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{probe.getsockname()[1]}", "JAX_NUM_PROCESSES": "2"}
    logs = [folder / f"{n}.log" for n in range(2)]
    processes = [launch(logs[n], **job, JAX_PROCESS_ID=str(n)) for n in range(2)]
    try:
        yield list(zip(processes, logs, strict=True))
    finally:
        for process, log in zip(processes, logs, strict=True):
            process.kill()
            process.wait()
            print(f"The end of {log}:", log.read_text()[-6000:], sep="\n")  # Pytest shows it if the test fails.


on_loopback = pytest.mark.skipif(
    not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback,
    reason="gloo listens where the host's name points, which here is not loopback",
)
