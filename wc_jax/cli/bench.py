"""`wc-jax bench`: what the shipped model's clients cost, in a growing crowd or over a long session."""

import dataclasses
import json
from collections.abc import Iterator

from wc_jax.cli.models import open_inputs, open_program
from wc_jax.cli.rollout import control_source
from wc_jax.client.replay import generate
from wc_jax.client.session import Session
from wc_jax.evaluation import timing
from wc_jax.parallel.mesh import client_mesh
from wc_jax.weights import bundle

_WHOLE_ROUND = 3600  # Seconds: more than a shipped round has.


def _rows(clients: list[int], minutes: int) -> Iterator[dict]:
    model, recordings = open_inputs(bundle.DEFAULT, bundle.ROUNDS)
    played, game = recordings.find(None), recordings.game
    for count in clients:
        replay, _ = control_source(played, model, count, None, _WHOLE_ROUND, "predicted")
        program, weights = open_program(model, None, "predicted", "on", players=replay.seats.teams.shape[1])
        if minutes:
            session = Session(program, weights, client_mesh(count))
            yield from timing.by_minute(
                game, generate(session, model.autoencoder, replay, 0, minutes * game.blocks(60))
            )
        else:
            yield timing.crowd_cost(dataclasses.replace(program, predicted=False), weights, replay)


def bench(clients: list[int] | None = None, minutes: int = 0) -> None:
    for row in _rows(clients or ([1] if minutes else [2, 4, 8, 16]), minutes):
        print(json.dumps(row), flush=True)
