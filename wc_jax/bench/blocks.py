"""The time of a block, whole and part by part, in seconds for all of a device's clients."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.bench import timing
from wc_jax.bench.workload import Workload, full_bank, made_up_round, windows
from wc_jax.client import block, scene, tracker
from wc_jax.client.conditions import bind
from wc_jax.client.program import State, Weights
from wc_jax.client.replay import Generated
from wc_jax.client.session import Session
from wc_jax.diffusion import samplers
from wc_jax.game import BLOCK, Game
from wc_jax.models.generator import Generator, KVCache
from wc_jax.parallel.mesh import client_mesh
from wc_jax.world.frames import Window, take


def window_frames(work: Workload) -> int:
    return 1 + BLOCK * (1 + work.program.shares_scene) + work.spec.sampling.recent


def closed_loop(work: Workload, clients: int) -> dict[str, float]:
    """A session's step with full banks, up to pictures on the host; then its parts besides the generator."""
    program, autoencoder = work.program, work.autoencoder
    source = made_up_round(work.spec.game, work.spec.latent_shape, clients, 1 + BLOCK)
    session, feed, heads = Session(program, work.weights, client_mesh(1)), next(source.feeds()), program.heads
    assert heads is not None
    state = session.start(0, source.seats, source.first_latents, source.feed(slice(1)))
    decoder = autoencoder.decode(source.first_latents)[1]
    bank = full_bank(work.spec.game, clients, work.spec.sampling.bank, heads.depth_grid) if state.scene else None

    @functools.partial(jax.jit, donate_argnums=0)
    def filled(state: State, bank: Any) -> State:
        if state.scene is None:
            return state
        copies = jax.tree.map(lambda x, rows: rows.at[:].set(x), bank, state.scene.bank)
        return state._replace(scene=state.scene.replace(bank=copies))

    def play() -> np.ndarray:
        nonlocal state
        state, played = session.step(filled(state, bank), feed, 0)  # A step drops the entries that nobody holds.
        return np.asarray(autoencoder.decode(played.latents, decoder)[0])

    seconds = {"block": timing.median_seconds(play)}
    state = filled(state, bank)
    latents, ticks = state.client.latest.latents, feed.inputs.controls.ticks

    def depth(params: Any, depths: Any, latents: jax.Array) -> Any:
        return heads.depth(params, latents + 1), depths.add(functools.partial(heads.depth, params), latents)

    assert state.senses is not None
    read = functools.partial(tracker.read, heads)
    parts: dict[str, tuple] = {
        "state_model": (jax.vmap(read, (None, 0, 0, 0)), work.weights.heads, state.senses.tracker, latents, ticks),
        "depth": (jax.vmap(depth, (None, 0, 0)), work.weights.heads, state.depths, latents),
        "decoding": (type(autoencoder).decode, autoencoder, latents, decoder),
    }
    if state.scene is not None:
        parts["retrieval"] = functools.partial(jax.lax.map, lambda row: program.request(*row)), (state, feed.own)
    return seconds | {name: timing.jitted_seconds(*call) for name, call in parts.items()}


def generator_block(work: Workload, clients: int) -> tuple[Any, tuple]:
    """The generator's block with memory and recorded labels, as a function of the weights and its other arguments."""
    spec = work.spec
    source = made_up_round(spec.game, spec.latent_shape, clients, 1 + BLOCK)
    first, feed = source.feed(slice(1)), next(source.feeds())
    start = functools.partial(block.start, spec, 0, players=take(source.players, slice(1)))
    started = jax.jit(jax.vmap(start))(source.seats, source.first_latents, first.inputs)

    def step(weights: Weights, table: Any, found: jax.Array, client: block.Client, inputs: block.Inputs) -> jax.Array:
        memory = (scene.packed(client), found) if work.program.shares_scene else None
        return block.step(spec, weights.generator, weights.prompt, client, inputs, table, memory=memory).latest.latents

    table, started = take(source.players, slice(1, None)), started.replace(kept=started.kept + spec.sampling.recent)
    return jax.jit(jax.vmap(step, (None, None, None, 0, 0))), jax.device_put((table, True, started, feed.inputs))


def generator_parts(work: Workload, clients: int) -> dict[str, float]:
    spec, weights = work.spec, work.weights
    batch = windows(spec.game, spec.latent_shape, clients, window_frames(work))
    step, arguments = generator_block(work, clients)

    def embed(weights: Weights, batch: Window) -> Any:
        return bind(spec, weights.generator, weights.prompt, batch).embedded

    def generator(weights: Weights, embedded: Any) -> Any:
        return Generator(spec.generator, weights.generator, embedded)

    def prefill(weights: Weights, embedded: Any, context: jax.Array) -> KVCache:
        return generator(weights, embedded).prefill(context, jnp.zeros(context.shape[:2]))

    def steps(weights: Weights, embedded: Any, cache: KVCache, noise: jax.Array) -> jax.Array:
        return samplers.few_steps(spec.schedule, samplers.block_flow(generator(weights, embedded), cache), noise)[0]

    context, target = jnp.split(batch.frames.latents, [window_frames(work) - BLOCK], 1)
    embed, prefill = jax.jit(embed), jax.jit(prefill)
    embedded, noise = embed(weights, batch), jnp.stack([target] * len(spec.schedule.steps))
    return {
        "generator": timing.median_seconds(step, weights, *arguments),
        "field": timing.median_seconds(embed, weights, batch),
        "prefill": timing.median_seconds(prefill, weights, embedded, context),
        "steps": timing.jitted_seconds(steps, weights, embedded, prefill(weights, embedded, context), noise),
    }


def by_minute(game: Game, blocks: Iterator[Generated]) -> Iterator[dict[str, float]]:
    """For each minute of game time. Sharpness is the mean difference of neighbouring pixels, out of 255."""
    compiling, rows, clock = timing.Compiling(), [], time.perf_counter()
    for index, made in enumerate(blocks):
        pixels, before, clock = made.video.astype(np.int16), clock, time.perf_counter()
        rows.append((clock - before, np.mean([np.abs(np.diff(pixels, axis=a)).mean() for a in (2, 3)])))
        if index and index % game.blocks(60) == 0:
            seconds, sharpness = np.array(rows).T
            yield {
                "minute": index // game.blocks(60),
                "block_ms": round(1e3 * np.median(seconds), 1),
                "peak_mb": round(timing.peak_bytes() / 1e6),
                "compile_seconds": round(compiling.seconds, 1),
                "sharpness": round(sharpness.mean(), 2),
                "restarts": int(made.restarts.sum()),
            }
            rows.clear()
            compiling.spans.clear()
