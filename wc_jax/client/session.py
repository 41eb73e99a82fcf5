"""A session: clients on a mesh, one or more to a device. Only published state crosses between devices."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import flax.struct
import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from wc_jax.client import block, closed_loop
from wc_jax.client.block import Client, Inputs
from wc_jax.client.conditions import FieldMode
from wc_jax.game import BLOCK
from wc_jax.models.layers import Params
from wc_jax.parallel.mesh import CLIENT
from wc_jax.spec import ModelSpec
from wc_jax.state_spec import StateSpec
from wc_jax.world.frames import Frames, Seat, take
from wc_jax.world.table import PlayerTable


class Feed(flax.struct.PyTreeNode):
    """What a control source gives a session of N clients for frame 0, or for one block."""

    inputs: Inputs  # [N, F, ...]
    own: PlayerTable  # [N, F, ...]: each client's own column of the table
    bystanders: PlayerTable  # [F, P, ...]: the players who run no client


class Clients(NamedTuple):
    """A session's state, with N in front of each array."""

    client: Client
    senses: closed_loop.Senses | None


_FEED = Feed(P(CLIENT), P(CLIENT), P())  # type: ignore[arg-type]


def _exchange(seats: Seat, own: PlayerTable, bystanders: PlayerTable) -> PlayerTable:
    """Everyone's table, from the clients' messages."""
    slots, messages = jax.lax.all_gather((seats.slot, own), CLIENT, tiled=True)
    return jax.tree.map(lambda table, rows: table.at[:, slots].set(rows.swapaxes(0, 1)), bystanders, messages)


class Session:
    """Compiled programs for one model on one mesh.

    With `heads`, the state model and depth head, clients run the closed loop. Without, they publish the states that
    they are fed.
    """

    def __init__(
        self,
        spec: ModelSpec,
        params: Params,
        prompt: jax.Array | None,
        mesh: Mesh,
        heads: tuple[StateSpec, Params] | None = None,
        field: FieldMode = "on",
    ) -> None:
        self.spec = spec
        state_spec, state_params = heads or (None, None)
        self._weights = jax.device_put((params, prompt, state_params), NamedSharding(mesh, P()))

        def start(weights: tuple, seed: int, seats: Seat, latents: jax.Array, feed: Feed) -> Clients:
            begin = functools.partial(block.start, spec, seed, players=_exchange(seats, feed.own, feed.bystanders))
            client = jax.vmap(begin)(seats, latents, feed.inputs)
            if state_spec is None:
                return Clients(client, None)
            sense = functools.partial(closed_loop.start, state_spec, weights[2], spec.sampling.recent)
            return Clients(*jax.vmap(sense)(client))

        def step(weights: tuple, clients: Clients, feed: Feed, opening: bool) -> Clients:
            (client, senses), (params, prompt, head_params) = clients, weights
            generate: Callable = functools.partial(block.step, spec, params, prompt, opening=opening, field=field)
            if state_spec is None or senses is None:
                players = _exchange(client.seat, feed.own, feed.bystanders)
                return Clients(jax.vmap(generate, (0, 0, None))(client, feed.inputs, players), None)
            senses, own = jax.vmap(functools.partial(closed_loop.publish, state_spec))(client, senses, feed.own)
            players = _exchange(client.seat, own, feed.bystanders)
            advance = functools.partial(closed_loop.step, state_spec, head_params, generate, opening=opening)
            return Clients(*jax.vmap(advance, (0, 0, 0, None))(client, senses, feed.inputs, players))

        def on_mesh(function: Callable, *specs: P) -> Callable:
            # Unchecked, because the samplers' loops start from constants, which the check takes for replicated.
            return jax.shard_map(
                function, mesh=mesh, in_specs=(P(), *specs, _FEED), out_specs=P(CLIENT), check_vma=False
            )

        self._start = jax.jit(on_mesh(start, P(), P(CLIENT), P(CLIENT)))
        self._steps = {
            opening: jax.jit(on_mesh(functools.partial(step, opening=opening), P(CLIENT)), donate_argnums=1)
            for opening in (False, True)
        }

    def start(self, seed: int, seats: Seat, latents: jax.Array, feed: Feed) -> Clients:
        return self._start(self._weights, seed, seats, latents, feed)

    def step(self, clients: Clients, feed: Feed, index: int) -> Clients:
        """Advances all clients by block number `index`, reusing their memory."""
        return self._steps[index < self.spec.sampling.opening_blocks](self._weights, clients, feed)

    def run(self, clients: Clients, feeds: Iterable[Feed]) -> Iterator[Frames]:
        """Yields each block's frames [N, 4, ...], from the start of a round."""
        for index, feed in enumerate(feeds):
            clients = self.step(clients, feed, index)
            yield take(clients.client.recent, (slice(None), slice(-BLOCK, None)))
