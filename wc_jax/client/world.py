"""The clients of one world, as two pure functions. Sessions and environments are layers over these.

Both are given the N clients that are on one device, and reach the others by collectives over the axis `CLIENT`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Float, Int

from wc_jax.arrays import Array
from wc_jax.client import fighting, scene
from wc_jax.client.block import PlayerInputs
from wc_jax.client.carrying import Prefill
from wc_jax.client.client import Client, ClientState, Weights
from wc_jax.client.window import Memory, MemoryBlock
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
    """The block from which each client's memory, or the first frame of it, came. Both are -1 if it has no new one."""

    owner: Array  # The slot of the player who generated it.
    block: Array  # Its number, counting from 0.


class BlockOutput(NamedTuple):
    """The results of one block of N clients."""

    latents: Float[Array, "N K H W C"]
    players: PlayerTable  # [N, K, P], as published
    retrieved: Retrieved  # [N]
    restarts: Int[Array, " N"]  # The number of blocks so far that were dropped because they were not finite.
    outcome: fighting.Outcome | None = None  # [N], if the players fight.


_from_all = functools.partial(jax.lax.all_gather, axis_name=CLIENT, tiled=True)


def _exchange(infos: PlayerInfo, own: PlayerTable, bystanders: PlayerTable) -> PlayerTable:
    """Returns the table of all players, from the clients' messages."""
    slots, messages = _from_all((infos.slot, own))
    bystanders = jax.tree.map(jnp.asarray, bystanders)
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


def start(
    client: Client, weights: Weights, seed: int, infos: PlayerInfo, latents: jax.Array, first: BlockInputs
) -> ClientState:
    """Returns the clients' state at frame 0, whose `latents` are [N, 1, H, W, C]."""
    owners = len(latents) * jax.lax.axis_size(CLIENT)
    table = _exchange(infos, first.own, first.bystanders)
    begin = functools.partial(client.start, weights, table=table, owners=owners, seed=seed)
    return jax.vmap(begin)(infos, latents, first.inputs)


def _heard(fights: fighting.Fight, slots: jax.Array) -> fighting.Heard:
    """Returns the tallies of the clients in `slots`. A player who runs no client has none, and cannot be hurt."""
    nothing = jax.tree.map(lambda x: jnp.zeros_like(x[0]), fights.heard)
    sent = fighting.Heard(_from_all(fights.own), jnp.ones(len(slots), bool))
    return jax.tree.map(lambda rows, own: rows.at[slots].set(own), nothing, sent)


def _prefilled_in_turn(
    client: Client,
    weights: Weights,
    state: ClientState,
    inputs: PlayerInputs,
    table: PlayerTable,
    memory: Memory | None,
) -> ClientState:
    """Returns the state with each client's next prefill. Under `vmap`, all would pay for the one whose turn it is."""

    def prefill(index: jax.Array, prefills: Prefill) -> Prefill:
        own, own_inputs, own_memory = take((state._replace(prefill=prefills), inputs, memory), index)
        new = client.prefill(weights, own, own_inputs, table, own_memory)
        return jax.tree.map(lambda rows, row: jax.lax.dynamic_update_index_in_dim(rows, row, index, 0), prefills, new)

    inputs = jax.tree.map(jnp.asarray, inputs)
    return state._replace(prefill=jax.lax.fori_loop(0, len(state.context.blocks), prefill, state.prefill))


def step(client: Client, weights: Weights, state: ClientState, block: BlockInputs) -> tuple[ClientState, BlockOutput]:
    """Advances the clients by one block."""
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
        is_shown = (owner != NOTHING) & jax.vmap(client.prefill_is_due)(state)
        retrieved = Retrieved(*jnp.where(is_shown, jnp.stack([slots[owner], number]), NOTHING))
    if client.carries:
        state = _prefilled_in_turn(client, weights, state, block.inputs, table, memory)

    generate = jax.vmap(functools.partial(client.generate, weights), (0, 0, None, 0))
    state, update = generate(state, block.inputs, table, memory)
    if update is not None:
        state = jax.vmap(client.receive, (0, None, None))(state, slots, _from_all(update))
    latest = state.context.latest
    outcome = state.fight and fighting.outcome(client.spec, state.fight)
    return state, BlockOutput(latest.latents, latest.players, retrieved, state.context.restarts, outcome)


def on_one_device(function: Callable, *arguments: Any) -> Any:
    """Calls `start` or `step` for a world whose clients are all on one device."""
    return take(jax.vmap(lambda: function(*arguments), axis_name=CLIENT, axis_size=1)(), 0)
