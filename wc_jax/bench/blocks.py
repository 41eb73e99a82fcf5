"""The time of a block, whole and part by part, in seconds for all of a device's clients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.arrays import Params
from wc_jax.bench.workload import Workload, full_bank
from wc_jax.client import block, denoising, scene, tracker
from wc_jax.client.client import ClientState, Weights
from wc_jax.client.depths import DepthCache
from wc_jax.client.mesh_driver import MeshDriver
from wc_jax.data import made_up
from wc_jax.data.made_up import windows
from wc_jax.models.conditions import bind
from wc_jax.models.generator import Generator
from wc_jax.models.inputs import Embeddings
from wc_jax.models.kv_cache import KVCache
from wc_jax.parallel import compiler
from wc_jax.parallel.mesh import client_mesh
from wc_jax.system import timing
from wc_jax.world.bank import MemoryBank
from wc_jax.world.frames import Window, take
from wc_jax.world.table import PlayerTable


def window_frames(work: Workload) -> int:
    """Returns the latent frames in a client's window: frame 0, any memory block, the recent ones and the new block."""
    return 1 + work.spec.sampling.recent + (2 if work.client.shares_scene else 1) * work.spec.block


def closed_loop(work: Workload, clients: int) -> dict[str, float]:
    """Times a whole block with full banks, up to decoded frames on the host, and then its parts but the generator."""
    spec = work.spec
    state_spec = work.client.state_spec
    assert state_spec is not None
    source = made_up.replay(spec.game, spec.clock, spec.latent_shape, clients=clients, frames=1 + spec.block)
    inputs = next(source.by_block())
    driver = MeshDriver(work.client, work.weights, client_mesh(1))
    state = driver.start(source.infos, source.first_latents, source.at(slice(1)), seed=0)
    _, decoder_state = work.autoencoder.decode(source.first_latents)
    bank = (
        full_bank(spec.game, clients, spec.sampling.bank, (spec.block, *state_spec.depth_grid)) if state.scene else None
    )

    @functools.partial(jax.jit, donate_argnums=0)
    def filled(state: ClientState, bank: MemoryBank | None) -> ClientState:
        if state.scene is None:
            return state
        copies = jax.tree.map(lambda x, rows: rows.at[:].set(x), bank, state.scene.bank)
        return state._replace(scene=state.scene.replace(bank=copies))

    def play() -> np.ndarray:
        nonlocal state
        state, output = driver.step(filled(state, bank), inputs, 0)  # A step drops the entries that nobody holds.
        return np.asarray(work.autoencoder.decode(output.latents, decoder_state)[0])

    def depth(params: Params, depths: DepthCache, latents: jax.Array) -> tuple[jax.Array, DepthCache]:
        return state_spec.depth(params, latents + 1), depths.add(functools.partial(state_spec.depth, params), latents)

    seconds = {"block": timing.median_seconds(play)}
    state = filled(state, bank)
    assert state.loop is not None
    latents = state.context.latest.latents
    read = jax.vmap(functools.partial(tracker.read, state_spec), (None, 0, 0, 0))
    parts: dict[str, tuple] = {
        "state_model": (read, work.weights.state, state.loop.tracker, latents, inputs.inputs.controls.state_input),
        "depth": (jax.vmap(depth, (None, 0, 0)), work.weights.state, state.depths, latents),
        "decoding": (type(work.autoencoder).decode, work.autoencoder, latents, decoder_state),
    }
    if state.scene is not None:
        parts["retrieval"] = functools.partial(jax.lax.map, lambda row: work.client.retrieve(*row)), (state, inputs.own)
    return seconds | {name: timing.jitted_seconds(*call) for name, call in parts.items()}


def generator_block(work: Workload, clients: int) -> tuple[jax.stages.Wrapped, tuple]:
    """Returns a jitted function that generates a block, and the arguments that follow its weights.

    The block has recorded states and, if the client shares scene state, a memory block.
    """
    spec = work.spec
    source = made_up.replay(spec.game, spec.clock, spec.latent_shape, clients=clients, frames=1 + spec.block)
    start = functools.partial(block.start, spec, table=take(source.players, slice(1)), seed=0)
    started = jax.jit(jax.vmap(start))(source.infos, source.first_latents, source.at(slice(1)).inputs)
    started = started.replace(kept=started.kept + spec.sampling.recent)

    def step(
        weights: Weights, table: PlayerTable, has_memory: jax.Array, context: block.Context, inputs: block.PlayerInputs
    ) -> jax.Array:
        memory = (scene.latest_block(context), has_memory) if work.client.shares_scene else None
        return work.client.draft(weights, ClientState(context), inputs, table, memory).context.latest.latents

    arguments = take(source.players, slice(1, None)), True, started, next(source.by_block()).inputs
    options = compiler.client_options(client_mesh(1))
    return jax.jit(jax.vmap(step, (None, None, None, 0, 0)), compiler_options=options), jax.device_put(arguments)


def generator_parts(work: Workload, clients: int) -> dict[str, float]:
    """Times the generator's block, and then its conditioning, its KV cache prefill and its denoising steps."""
    spec = work.spec
    weights = work.weights
    batch = windows(spec.game, spec.clock, spec.latent_shape, size=clients, frames=window_frames(work))
    step, arguments = generator_block(work, clients)

    context, target = jnp.split(batch.frames.latents, [window_frames(work) - spec.block], 1)

    def embed(weights: Weights, batch: Window) -> Embeddings:
        return bind(spec, weights.generator, weights.prompt, batch, batch.frames.latents[:, : -spec.block]).embeddings

    def prefill(weights: Weights, embeddings: Embeddings, context: jax.Array) -> KVCache:
        return Generator(spec.generator, weights.generator, embeddings).prefill(context, jnp.zeros(context.shape[:2]))

    def steps(weights: Weights, embeddings: Embeddings, cache: KVCache, noise: jax.Array) -> jax.Array:
        generator = Generator(spec.generator, weights.generator, embeddings)
        return denoising.denoise(generator, cache, denoising.block_solver(spec), noise)[0]

    embed = jax.jit(embed)
    prefill = jax.jit(prefill)
    embeddings = embed(weights, batch)
    noise = jnp.stack([target] * len(spec.schedule.steps), 1)
    return {
        "generator": timing.median_seconds(step, weights, *arguments),
        "field": timing.median_seconds(embed, weights, batch),
        "prefill": timing.median_seconds(prefill, weights, embeddings, context),
        "steps": timing.jitted_seconds(steps, weights, embeddings, prefill(weights, embeddings, context), noise),
    }
