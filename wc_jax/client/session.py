"""A session: clients on a mesh, one or more to a device. Only their messages cross between devices."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from wc_jax.arrays import Array
from wc_jax.client import scene
from wc_jax.client.block import Inputs
from wc_jax.client.program import Program, State, Weights
from wc_jax.client.window import Remembered
from wc_jax.parallel import hosts
from wc_jax.parallel.mesh import CLIENT
from wc_jax.world.bank import NOTHING
from wc_jax.world.frames import Seat, take
from wc_jax.world.table import PlayerTable


class Feed(flax.struct.PyTreeNode):
    """What a control source gives a session of N clients for frame 0, or for one block."""

    inputs: Inputs  # [N, F, ...]
    own: PlayerTable  # [N, F, ...]: each client's own column of the table
    bystanders: PlayerTable  # [F, P, ...]: the players who run no client


class Played(NamedTuple):
    """One block of N clients."""

    latents: Array  # [N, 4, H, W, C]
    players: PlayerTable  # [N, 4, P, ...], as published
    retrieved: Array  # [N, 2]: the slot of the memory's owner and its block number, or NOTHING
    restarts: Array  # [N], so far


_FEED = Feed(P(CLIENT), P(CLIENT), P())  # type: ignore[arg-type]
_everyone = functools.partial(jax.lax.all_gather, axis_name=CLIENT, tiled=True)


def _exchange(seats: Seat, own: PlayerTable, bystanders: PlayerTable) -> PlayerTable:
    """Everyone's table, from the clients' messages."""
    slots, messages = _everyone((seats.slot, own))
    return jax.tree.map(lambda table, rows: table.at[:, slots].set(rows.swapaxes(0, 1)), bystanders, messages)


def _fetch(scenes: scene.Scene, owners: jax.Array, blocks: jax.Array) -> Remembered:
    """The blocks that this device's clients ask for. Each device answers every request, with zeros if not its own."""
    local = len(owners)
    owners, blocks = _everyone((owners, blocks))
    device, row = jnp.divmod(owners, local)

    def answer(here: jax.Array, row: jax.Array, block: jax.Array) -> Remembered:
        found = take(scenes.blocks, (row, scene.place_of(scenes.shelf.entries.block[row], block)))
        return jax.tree.map(lambda x: jnp.where(here, x, 0), found)

    answers = jax.vmap(answer)(device == jax.lax.axis_index(CLIENT), row, blocks)
    return jax.lax.psum_scatter(answers, CLIENT, tiled=True)


def _start(program: Program, weights: Weights, seed: int, seats: Seat, latents: jax.Array, feed: Feed) -> State:
    owners, table = len(latents) * jax.lax.axis_size(CLIENT), _exchange(seats, feed.own, feed.bystanders)
    return jax.vmap(functools.partial(program.start, weights, owners, seed, table=table))(seats, latents, feed.inputs)


def _step(program: Program, opening: bool, weights: Weights, state: State, feed: Feed) -> tuple[State, Played]:
    state, own = jax.vmap(functools.partial(program.announce, opening))(state, feed.own)
    table, slots = _exchange(state.client.seat, own, feed.bystanders), _everyone(state.client.seat.slot)
    memory, retrieved = None, jnp.full((len(own.states), 2), NOTHING)
    if state.scene is not None and not opening:
        # One by one, because each client's culling leaves another amount of work.
        owner, block, _, _ = jax.lax.map(lambda row: program.request(*row), (state, own))
        memory = _fetch(state.scene, owner, block), owner != NOTHING
        retrieved = jnp.stack([jnp.where(owner != NOTHING, slots[owner], NOTHING), block], -1)
    generate = jax.vmap(functools.partial(program.generate, weights, opening), (0, 0, None, 0))
    state, notice = generate(state, feed.inputs, table, memory)
    if notice is not None:
        state = jax.vmap(program.receive, (0, None, None))(state, slots, _everyone(notice))
    return state, Played(state.client.latest.latents, state.client.latest.players, retrieved, state.client.restarts)


def compile_for(program: Program, mesh: Mesh | AbstractMesh) -> tuple[Callable, dict[bool, Callable]]:
    """The start, and the step of an opening block and of any other."""

    def on_mesh(function: Callable, *specs: P) -> Callable:
        # Unchecked, because the samplers' loops start from constants, which the check takes for replicated.
        return jax.shard_map(function, mesh=mesh, in_specs=(P(), *specs, _FEED), out_specs=P(CLIENT), check_vma=False)

    return jax.jit(on_mesh(functools.partial(_start, program), P(), P(CLIENT), P(CLIENT))), {
        opening: jax.jit(on_mesh(functools.partial(_step, program, opening), P(CLIENT)), donate_argnums=1)
        for opening in (False, True)
    }


class Session:
    """A program and its weights on a mesh. Its state has N in front of each array."""

    def __init__(self, program: Program, weights: Weights, mesh: Mesh) -> None:
        self.program, self._weights = program, hosts.place(weights, NamedSharding(mesh, P()))
        self.spans_hosts = mesh.is_multi_process
        self._start, self._steps = compile_for(program, mesh)

    def start(self, seed: int, seats: Seat, latents: Array, feed: Feed) -> State:
        return self._start(self._weights, seed, seats, latents, feed)

    def step(self, state: State, feed: Feed, index: int) -> tuple[State, Played]:
        """Advances all clients by block number `index`, reusing their memory."""
        return self._steps[self.program.is_opening(index)](self._weights, state, feed)

    def run(self, state: State, feeds: Iterable[Feed]) -> Iterator[Played]:
        """Yields each block, from the start of a round."""
        for index, feed in enumerate(feeds):
            state, played = self.step(state, feed, index)
            yield played
