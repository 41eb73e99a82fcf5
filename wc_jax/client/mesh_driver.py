"""Clients on a device mesh, one or more to a device. Only their messages cross between devices, as collectives."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Float, Int

from wc_jax.arrays import Array
from wc_jax.client import fighting, scene
from wc_jax.client.block import PlayerInputs
from wc_jax.client.client import Client, ClientState, Weights
from wc_jax.client.opening import client_at
from wc_jax.client.window import MemoryBlock
from wc_jax.models import serving
from wc_jax.parallel import compiler
from wc_jax.parallel.mesh import CLIENT
from wc_jax.world.bank import NOTHING
from wc_jax.world.frames import PlayerInfo, take
from wc_jax.world.retrieval import Choice
from wc_jax.world.table import PlayerTable


class BlockInputs(flax.struct.PyTreeNode):
    """What N clients are given for frame 0, or for one block."""

    inputs: PlayerInputs  # [N, F]
    own: PlayerTable  # [N, F]: each client's own rows of the player table
    bystanders: PlayerTable  # [F, P]: the players who run no client


class Retrieved(NamedTuple):
    """The block from which each client's memory, or the first frame of it, came. Both are -1 if it had none."""

    owner: Array  # The slot of the player who generated it.
    block: Array  # Its number, counting from 0.


class BlockOutput(NamedTuple):
    """The results of one block of N clients."""

    latents: Float[Array, "N K H W C"]
    players: PlayerTable  # [N, K, P], as published
    retrieved: Retrieved  # [N]
    restarts: Int[Array, " N"]  # The number of blocks so far that were dropped because they were not finite.
    outcome: fighting.Outcome | None = None  # [N], if the players fight.


class ClientFunctions(NamedTuple):
    """A client's functions, mapped over the clients of a mesh and jitted."""

    start: Callable
    step: jax.stages.Wrapped
    inspect: Callable


_INPUTS_LAYOUT = BlockInputs(P(CLIENT), P(CLIENT), P())  # type: ignore[arg-type]
_from_all = functools.partial(jax.lax.all_gather, axis_name=CLIENT, tiled=True)


def _exchange(infos: PlayerInfo, own: PlayerTable, bystanders: PlayerTable) -> PlayerTable:
    """Returns the table of all players, from the clients' messages."""
    slots, messages = _from_all((infos.slot, own))
    return jax.tree.map(lambda table, rows: table.at[:, slots].set(rows.swapaxes(0, 1)), bystanders, messages)


def _fetch(scenes: scene.SceneState, choices: Choice) -> MemoryBlock:
    """Returns the memories [N, K] that this device's clients have chosen.

    Every device answers every request, with zeros unless it holds the owner, and the answers are summed.
    """
    clients_here = len(choices.owner)
    owners, blocks, frames = _from_all(choices)
    device, row = jnp.divmod(owners, clients_here)

    def answer(is_here: jax.Array, row: jax.Array, block: jax.Array, frame: jax.Array) -> MemoryBlock:
        stored = take(scenes.blocks, (row, scene.place_of(scenes.local.entries.block[row], block), frame))
        return jax.tree.map(lambda x: jnp.where(is_here, x, 0), stored)

    answers = jax.vmap(jax.vmap(answer))(device == jax.lax.axis_index(CLIENT), row, blocks, frames)
    summed = jax.lax.psum_scatter(answers, CLIENT, tiled=True)
    return jax.tree.map(lambda x, like: x.astype(like.dtype), summed, scenes.blocks)  # Flags were summed as integers.


def _start(
    client: Client, weights: Weights, seed: int, infos: PlayerInfo, latents: jax.Array, first: BlockInputs
) -> ClientState:
    owners = len(latents) * jax.lax.axis_size(CLIENT)
    table = _exchange(infos, first.own, first.bystanders)
    start = functools.partial(client.start, weights, table=table, owners=owners, seed=seed)
    return jax.vmap(start)(infos, latents, first.inputs)


def _heard(fights: fighting.Fight, slots: jax.Array) -> fighting.Heard:
    """Returns the tallies of the clients in `slots`. A player who runs no client has none, and cannot be hurt."""
    nothing = jax.tree.map(lambda x: jnp.zeros_like(x[0]), fights.heard)
    sent = fighting.Heard(_from_all(fights.own), jnp.ones(len(slots), bool))
    return jax.tree.map(lambda rows, own: rows.at[slots].set(own), nothing, sent)


def _step(client: Client, weights: Weights, state: ClientState, block: BlockInputs) -> tuple[ClientState, BlockOutput]:
    slots = _from_all(state.context.info.slot)
    if state.fight:
        state = jax.vmap(client.hear, (0, None))(state, _heard(state.fight, slots))
    state, own = jax.vmap(client.publish)(state, block.own)
    table = _exchange(state.context.info, own, block.bystanders)

    memory = None
    nothing = jnp.full(len(own.weapons), NOTHING)
    retrieved = Retrieved(nothing, nothing)
    if state.scene is not None and client.retrieves:
        # Clients retrieve one by one, because culling leaves each a different amount of work.
        choice = jax.lax.map(lambda row: client.retrieve(*row), (state, own))
        owner, number, _ = take(choice, jnp.s_[:, 0])
        memory = _fetch(state.scene, choice), owner != NOTHING
        retrieved = Retrieved(jnp.where(owner != NOTHING, slots[owner], NOTHING), number)

    generate = jax.vmap(functools.partial(client.generate, weights), (0, 0, None, 0))
    state, update = generate(state, block.inputs, table, memory)
    if update is not None:
        state = jax.vmap(client.receive, (0, None, None))(state, slots, _from_all(update))
    latest = state.context.latest
    outcome = state.fight and fighting.outcome(client.spec, state.fight)
    return state, BlockOutput(latest.latents, latest.players, retrieved, state.context.restarts, outcome)


def with_weights(function: Callable, mesh: Mesh | AbstractMesh, inputs: tuple, outputs: object) -> Callable:
    """Returns `function` of the weights and other `inputs`, run on each device's part of them."""

    def mapped(weights: Weights, *arguments: object) -> object:
        layouts = (serving.layouts(weights), *inputs)
        # `check_vma` is off because the samplers' loops start from constants, which it takes to be replicated.
        return jax.shard_map(function, mesh=mesh, in_specs=layouts, out_specs=outputs, check_vma=False)(
            weights, *arguments
        )

    return mapped


@functools.lru_cache(maxsize=16)
def jitted_functions(client: Client, mesh: Mesh | AbstractMesh) -> ClientFunctions:
    """Returns the jitted functions of `client` on `mesh`. They are cached, so later sessions do not compile again."""

    def on_mesh(function: Callable, *layouts: object) -> Callable:
        return with_weights(function, mesh, layouts, P(CLIENT))

    step = on_mesh(functools.partial(_step, client), P(CLIENT), _INPUTS_LAYOUT)
    return ClientFunctions(
        start=jax.jit(on_mesh(functools.partial(_start, client), P(), P(CLIENT), P(CLIENT), _INPUTS_LAYOUT)),
        step=jax.jit(step, donate_argnums=1, compiler_options=compiler.client_options(mesh)),
        inspect=jax.jit(on_mesh(jax.vmap(client.inspect, (None, 0)), P(CLIENT))),
    )


class MeshDriver:
    """Runs N clients on a mesh. Their state has N in front of every array."""

    def __init__(self, client: Client, weights: Weights, mesh: Mesh) -> None:
        """Takes `weights` as `WorldModel.on_mesh` has placed them. Any others are copied there in every step."""
        self.client = client
        self.mesh = mesh
        self._weights = weights
        self._programs = jitted_functions(client, mesh)

    def start(self, infos: PlayerInfo, latents: Array, first: BlockInputs, *, seed: int) -> ClientState:
        """Returns the state at frame 0, whose `latents` are [N, 1, H, W, C]."""
        return self._programs.start(self._weights, seed, infos, latents, first)

    def step(self, state: ClientState, inputs: BlockInputs, index: int) -> tuple[ClientState, BlockOutput]:
        """Advances all clients by block number `index`. The buffers of `state` are donated."""
        return jitted_functions(client_at(self.client, index), self.mesh).step(self._weights, state, inputs)

    def compile_ahead(self, state: ClientState, inputs: BlockInputs) -> None:
        """Compiles the program that follows any opening blocks, so that it does not hold a session up later."""
        if client_at(self.client, 0) != self.client:
            self._programs.step.lower(self._weights, state, inputs).compile()

    def inspect(self, state: ClientState) -> tuple[jax.Array | None, jax.Array | None]:
        """Returns `Client.inspect` of every client."""
        return self._programs.inspect(self._weights, state)
