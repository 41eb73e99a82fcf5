"""`wc-jax bench`: the benchmark, on a bundle's weights where there is one."""

import json
from typing import Any

from wc_jax.bench import blocks, report
from wc_jax.bench.workload import Workload
from wc_jax.cli import sources
from wc_jax.cli.models import control_source, open_inputs, open_model, open_program
from wc_jax.client.replay import generate
from wc_jax.client.session import Session
from wc_jax.errors import InputError
from wc_jax.parallel.mesh import client_mesh
from wc_jax.weights import bundle, state_bundle

_WHOLE_ROUND = 3600  # Seconds: more than a shipped round has.


def _long_session(minutes: int, clients: int = 1) -> None:
    model, recordings = open_inputs(bundle.DEFAULT, bundle.ROUNDS)
    replay, _ = control_source(recordings.find(None), model, clients, None, _WHOLE_ROUND, "predicted")
    program, weights = open_program(model, None, "predicted", "on", players=replay.seats.teams.shape[1])
    session, game = Session(program, weights, client_mesh(clients)), recordings.game
    for row in blocks.by_minute(game, generate(session, model.autoencoder, replay, 0, minutes * game.blocks(60))):
        print(json.dumps(row), flush=True)


def bench(model: str | None = None, minutes: int = 0, **options: Any) -> None:
    if (model and "preset" in options) or (minutes and (model or options.keys() - {"clients"})):
        raise InputError("--model excludes --preset, and --minutes takes only --clients; leave one out")
    if minutes:
        return _long_session(minutes, **options)
    if model or options.get("preset", "doom") == "doom":
        folder = sources.model(model or bundle.DEFAULT)
        found = open_model(folder)
        program, weights = open_program(found, state_bundle.beside(folder), "predicted", "on")
        options |= {"given": Workload(program, weights, found.autoencoder), "preset": model or "doom"}
    report.main(**options)
