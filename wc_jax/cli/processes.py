"""A rollout over the network: a `wc-jax client` process for each client, in lockstep on loopback."""

import contextlib
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from wc_jax import video
from wc_jax.client.replay import Generated
from wc_jax.errors import InputError
from wc_jax.files import read_json
from wc_jax.game import BLOCK, VIDEO_PER_LATENT, video_frames
from wc_jax.net.roster import with_new_keys, write_secret


def _wait(processes: dict[int, subprocess.Popen], scratch: Path) -> None:
    while True:
        statuses = {slot: process.poll() for slot, process in processes.items()}
        if failed := [slot for slot, status in statuses.items() if status]:
            said = (scratch / f"{failed[0]}.log").read_text(errors="replace").strip() or f"status {statuses[failed[0]]}"
            raise InputError(f"client {failed[0]} has stopped: {said.splitlines()[-1].removeprefix('error: ')}")
        if None not in statuses.values():
            return
        time.sleep(0.1)


def run(folders: dict[int, Path], summary: dict[str, Any], options: dict[str, Any], fp8: bool) -> dict[str, Any]:
    """Has each client play what `summary` says into its folder. Returns the worst times, and the mean traffic."""
    if jax.default_backend() == "tpu":
        raise InputError("--transport: one process owns a host's TPU chips; use the mesh")
    devices = jax.local_device_count() if jax.default_backend() == "gpu" else 1
    settings = {name: summary[name] for name in ("round", "seconds", "states", "scene", "seed")}
    roster, keys = with_new_keys(list(folders), mode="lockstep", timeout=3600, **settings)
    processes = {}
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        roster.write(scratch / "session.json")
        for index, (slot, folder) in enumerate(folders.items()):
            write_secret(scratch / f"{slot}.key", keys[slot])
            own = {"slot": slot, "key": scratch / f"{slot}.key", "out": folder, "device": index % devices}
            flags = [f"--{name}={value}" for name, value in (options | own).items() if value is not None]
            flags += ["--fp8"] * fp8
            log = stack.enter_context((scratch / f"{slot}.log").open("w"))
            command = [sys.executable, "-m", "wc_jax.cli.main", "client", str(scratch / "session.json"), *flags]
            processes[slot] = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(processes[slot].kill)
        print(f"Started {len(processes)} client(s), which compile and then play in lockstep ...", flush=True)
        _wait(processes, scratch)
    rows = [read_json(folder / "summary.json", dict) for folder in folders.values()]
    combine = {"compile_seconds": max, "fps_per_client": min, "pushed_mbps": np.mean, "fetched_mbps": np.mean}
    return {name: float(how([row[name] for row in rows])) for name, how in combine.items()}  # type: ignore[operator]


def read_back(folders: dict[int, Path], size: tuple[int, int], blocks: int) -> Iterator[Generated]:
    """The session, from its clients' files, without latents. In lockstep all clients have the same players."""
    frames, paths = video_frames(1 + BLOCK * blocks), list(folders.values())
    views = zip(*(video.pictures(path / "video.mp4", size, frames) for path in paths), strict=True)
    players, start = np.load(paths[0] / "players.npy", mmap_mode="r"), 0
    retrieved = np.stack([np.load(path / "retrieved.npy") for path in paths], 1)
    restarts = np.array([read_json(path / "summary.json", dict)["restarts"] for path in paths])
    for block, end in enumerate(range(1, frames + 1, BLOCK * VIDEO_PER_LATENT)):
        pictures = np.stack(list(itertools.islice(views, end - start)), 1)
        yield Generated(np.zeros(0), pictures, players[start:end], retrieved[block], restarts * (block == blocks))
        start = end
