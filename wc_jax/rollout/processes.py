"""A rollout over the network: a `wc-jax client` process for each client, in lockstep on loopback."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax

from wc_jax.api.model import WorldModel
from wc_jax.errors import InputError
from wc_jax.net.session_config import with_new_keys, write_secret
from wc_jax.system.files import Record, read_json


def _wait(processes: dict[int, subprocess.Popen], scratch: Path) -> None:
    """Waits for all clients to end. If one fails, it raises an error with the last line of that one's log."""
    while True:
        statuses = {slot: process.poll() for slot, process in processes.items()}
        if failed := [slot for slot, status in statuses.items() if status]:
            said = (scratch / f"{failed[0]}.log").read_text(errors="replace").strip() or f"status {statuses[failed[0]]}"
            raise InputError(f"client {failed[0]} has stopped: {said.splitlines()[-1].removeprefix('error: ')}")
        if None not in statuses.values():
            return
        time.sleep(0.1)


def run_clients(folders: dict[int, Path], model: WorldModel, *, data: Path, summary: Record) -> Record:
    """Runs a process for each slot in `folders`, with the settings in `summary`, and waits for them.

    Each writes into its folder. Returns the worst compile time and frame rate, and the mean traffic.
    """
    if jax.default_backend() == "tpu":
        raise InputError("--transport: one process owns a host's TPU chips; use the mesh")
    devices = jax.local_device_count() // model.chips if jax.default_backend() == "gpu" else 1
    settings = {name: summary[name] for name in ("round", "seconds", "states", "scene", "seed")}
    config, keys = with_new_keys(list(folders), mode="lockstep", timeout=3600, **settings)
    options = {
        "model": model.name,
        "state-model": model.state_model_name,
        "autoencoder": model.autoencoder_name,
        "steps": model.spec.denoising_steps,
        "prefill-every": model.spec.sampling.prefill_every,
        "quantize": model.eight_bits,
        "chips": model.chips,
        "tracking": model.tracking,
        "data": data,
    }
    processes = {}
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        config.write(scratch / "session.json")
        for index, (slot, folder) in enumerate(folders.items()):
            write_secret(scratch / f"{slot}.key", keys[slot])
            own = {"slot": slot, "key": scratch / f"{slot}.key", "out": folder, "device": index % devices * model.chips}
            flags = [f"--{name}={value}" for name, value in (options | own).items() if value is not None]
            log = stack.enter_context((scratch / f"{slot}.log").open("w"))
            command = [sys.executable, "-m", "wc_jax.cli.main", "client", str(scratch / "session.json"), *flags]
            processes[slot] = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(processes[slot].kill)
        print(f"Started {len(processes)} client(s), which compile and then play in lockstep ...", flush=True)
        _wait(processes, scratch)
    rows = [read_json(folder / "summary.json", dict) for folder in folders.values()]
    return {
        "compile_seconds": max(row["compile_seconds"] for row in rows),
        "fps_per_client": min(row["fps_per_client"] for row in rows),
        "pushed_mbps": statistics.fmean(row["pushed_mbps"] for row in rows),
        "fetched_mbps": statistics.fmean(row["fetched_mbps"] for row in rows),
    }
