"""`wc-jax rollout` and `wc-jax demo`: a session of clients on a recorded round, written as videos."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from wc_jax.bench.timing import Compiling
from wc_jax.cli import outputs, processes
from wc_jax.cli.models import control_source, open_program, open_round, with_steps
from wc_jax.client.replay import Generated, generate
from wc_jax.client.session import Session
from wc_jax.evaluation.mosaic import Beside, Mosaic
from wc_jax.files import numbered_folder, require_new, staged_folder, write_json
from wc_jax.game import BLOCK, video_frames
from wc_jax.parallel import devices, hosts
from wc_jax.parallel.mesh import client_mesh
from wc_jax.weights import bundle


def rollout(
    out: Path,
    model: str = bundle.DEFAULT,
    data: str | None = None,
    round: str | None = None,
    clients: int | None = None,
    seconds: float | None = None,
    states: str = "predicted",
    scene: str = "on",
    state_model: str | None = None,
    autoencoder: str | None = None,
    seed: int = 0,
    fp8: bool = False,
    transport: str = "mesh",
    steps: int | None = None,
) -> None:
    if transport == "network":  # Its processes share the GPUs.
        devices.share_gpus()
    else:
        hosts.connect()
    hosts.on_first(lambda: require_new(out))
    opened = open_round(model, data, round, clients, autoencoder, state_model)
    folder, found, state_model, played, published, reference = opened
    found = with_steps(found, steps)
    replay, blocks = control_source(played, found, clients, seconds, published.seconds, states)
    slots = np.asarray(replay.seats.slot)
    program, weights = open_program(found, state_model, states, scene, players=replay.seats.teams.shape[1], fp8=fp8)
    game, size = program.spec.game, found.autoencoder.config.size
    own = Mosaic(game, list(slots), np.asarray(replay.seats.teams[0]), size, outputs.floor_plan(played, replay))
    mosaic = Beside(own, reference, "The authors' video") if reference.exists() else own
    summary: dict[str, Any] = {
        "model": model,
        "round": str(played.id),
        "clients": len(slots),
        "seconds": blocks * game.block_seconds,
        "states": states,
        "scene": "on" if program.shares_scene else "off",
        "seed": seed,
        "steps": found.spec.denoising_steps,
        "transport": transport,
    }

    def on_mesh() -> Iterator[Generated]:
        return generate(Session(program, weights, client_mesh(len(slots))), found.autoencoder, replay, seed, blocks)

    if not hosts.is_first():
        list(on_mesh())
        return
    with staged_folder(out) as draft:
        folders = {int(slot): draft / f"client_{slot}" for slot in slots}

        def watch(made: Iterator[Generated]) -> dict[str, int]:
            return outputs.tally(slots, blocks, outputs.with_mosaic(draft / "views.mp4", game.fps, mosaic, made))

        if transport == "network":
            options = {"model": folder, "data": played.root, "state-model": state_model, "autoencoder": autoencoder}
            summary |= processes.run(folders, summary, options | {"steps": steps}, fp8)
            summary |= watch(processes.read_back(folders, size, blocks))
        else:
            used = client_mesh(len(slots)).devices
            print(f"Compiling {len(slots)} client(s) for {len(used)} x {used[0].device_kind} ...", flush=True)
            made, compiling, clock = on_mesh(), Compiling(), time.perf_counter()
            summary |= watch(outputs.with_clients(folders, found, blocks, made))
            rate = video_frames(1 + BLOCK * blocks) / (time.perf_counter() - clock - compiling.seconds)
            summary |= {"compile_seconds": compiling.seconds, "fps_per_client": rate}
        write_json(draft / "summary.json", summary)
    print(f"Wrote {out / 'views.mp4'} ({summary['fps_per_client']:.3g} frames a second for each client)")


def demo(out: Path | None) -> None:
    rollout(out or numbered_folder("demo"))
