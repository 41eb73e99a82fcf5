"""Timing compiled functions, and what a session costs as it gains clients or runs on."""

import functools
import resource
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.client import block
from wc_jax.client.program import Program, Weights
from wc_jax.client.replay import Generated, Replay
from wc_jax.client.session import Session
from wc_jax.game import BLOCK, Game
from wc_jax.parallel.mesh import client_mesh
from wc_jax.world.frames import take


class Compiling:
    """Notes when JAX traces, lowers or compiles, from now on."""

    def __init__(self) -> None:
        self.spans: list[tuple[float, float]] = []
        jax.monitoring.register_event_time_span_listener(self._note)

    def _note(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            self.spans.append((start_time, end_time))

    @property
    def seconds(self) -> float:
        """Spans nest, and count once."""
        total = reached = 0.0
        for start, end in sorted(self.spans):
            total, reached = total + max(end - max(start, reached), 0), max(end, reached)
        return total


def median_seconds(function: Callable, *arguments: Any, repeats: int = 9) -> float:
    """After one call to warm up."""
    seconds = []
    for _ in range(repeats + 1):
        clock = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        seconds.append(time.perf_counter() - clock)
    return float(np.median(seconds[1:]))


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def crowd_cost(program: Program, weights: Weights, replay: Replay) -> dict[str, Any]:
    """Milliseconds for each client, on one device and with full banks."""
    session, clients, feed = Session(program, weights, client_mesh(1)), len(replay.first_latents), next(replay.feeds())
    state = session.start(0, replay.seats, replay.first_latents, replay.feed(slice(1)))
    state, played = session.step(state, feed, 0)
    assert state.scene is not None
    full = jax.tree.map(lambda x: jnp.broadcast_to(x[:, :, :1], x.shape), state.scene.bank)
    table, memory = take(played.players, 0), (take(state.scene.blocks, np.s_[:, 0]), np.ones(clients, bool))
    state = state._replace(scene=state.scene.replace(bank=full))

    def generate(params: Any, client: block.Client, inputs: block.Inputs, memory: tuple) -> jax.Array:
        return block.step(program.spec, params, weights.prompt, client, inputs, table, memory=memory).latest.latents

    calls: dict[str, Any] = {
        "generator_ms": (jax.vmap(generate, (None, 0, 0, 0)), weights.generator, state.client, feed.inputs, memory),
        "retrieval_ms": (jax.vmap(functools.partial(program.request, table=table)), state),
    }
    times = {name: median_seconds(jax.jit(f), *jax.device_put(arguments)) for name, (f, *arguments) in calls.items()}
    frames = 1 + 2 * BLOCK + program.spec.sampling.recent
    shape = {"window": [frames, *program.spec.latent_shape]}
    return {"clients": clients} | shape | {name: round(1e3 * seconds / clients, 1) for name, seconds in times.items()}


def by_minute(game: Game, blocks: Iterator[Generated]) -> Iterator[dict[str, float]]:
    """For each minute of game time. Sharpness is the mean difference of neighbouring pixels, out of 255."""
    compiling, rows, clock = Compiling(), [], time.perf_counter()
    for index, made in enumerate(blocks):
        pixels = made.video.astype(np.int16)
        rows.append((time.perf_counter() - clock, np.mean([np.abs(np.diff(pixels, axis=a)).mean() for a in (2, 3)])))
        if index and index % game.blocks(60) == 0:
            seconds, sharpness = np.array(rows).T
            yield {
                "minute": index // game.blocks(60),
                "block_ms": round(1e3 * np.median(seconds), 1),
                "peak_mb": round(peak_megabytes()),
                "compile_seconds": round(compiling.seconds, 1),
                "sharpness": round(sharpness.mean(), 2),
                "restarts": int(made.restarts.sum()),
            }
            rows.clear()
            compiling.spans.clear()
        clock = time.perf_counter()
