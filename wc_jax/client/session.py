"""A session: clients on a mesh, one or more to a device. Only published state crosses between devices."""

import functools
from collections.abc import Callable, Iterable, Iterator

import flax.struct
import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from wc_jax.client import block
from wc_jax.client.block import Client, Inputs
from wc_jax.game import BLOCK
from wc_jax.models.layers import Params
from wc_jax.parallel.mesh import CLIENT
from wc_jax.spec import ModelSpec
from wc_jax.world.frames import Seat
from wc_jax.world.table import PlayerTable


class Feed(flax.struct.PyTreeNode):
    """What a control source gives a session of N clients for frame 0, or for one block."""

    inputs: Inputs  # [N, F, ...]
    published: PlayerTable  # [N, F, ...]: each client's own column of the table, which it sends to the others
    bystanders: PlayerTable  # [F, P, ...]: the players who run no client


_FEED = Feed(P(CLIENT), P(CLIENT), P())  # type: ignore[arg-type]


def _exchange(seats: Seat, feed: Feed) -> PlayerTable:
    """Everyone's table, from the clients' messages."""
    slots, messages = jax.lax.all_gather((seats.slot, feed.published), CLIENT, tiled=True)
    return jax.tree.map(lambda table, rows: table.at[:, slots].set(rows.swapaxes(0, 1)), feed.bystanders, messages)


class Session:
    """Compiled programs for one model on one mesh. The clients are a value, with N in front of each array."""

    def __init__(
        self, spec: ModelSpec, params: Params, prompt: jax.Array | None, mesh: Mesh, field: bool = True
    ) -> None:
        self.spec = spec
        self._weights = jax.device_put((params, prompt), NamedSharding(mesh, P()))

        def start(seed: int, seats: Seat, latents: jax.Array, feed: Feed) -> Client:
            one = functools.partial(block.start, spec, seed, players=_exchange(seats, feed))
            return jax.vmap(one)(seats, latents, feed.inputs)

        def step(weights: tuple, clients: Client, feed: Feed, opening: bool) -> Client:
            players = _exchange(clients.seat, feed)
            params, prompt = weights
            one = functools.partial(block.step, spec, params, prompt, players=players, opening=opening, field=field)
            return jax.vmap(one)(clients, feed.inputs)

        def on_mesh(function: Callable, *specs: P) -> Callable:
            # Unchecked, because the samplers' loops start from constants, which the check takes for replicated.
            return jax.shard_map(function, mesh=mesh, in_specs=(*specs, _FEED), out_specs=P(CLIENT), check_vma=False)

        self.start = jax.jit(on_mesh(start, P(), P(CLIENT), P(CLIENT)))
        self._steps = {
            opening: jax.jit(on_mesh(functools.partial(step, opening=opening), P(), P(CLIENT)), donate_argnums=1)
            for opening in (False, True)
        }

    def step(self, clients: Client, feed: Feed, index: int) -> Client:
        """Advances all clients by block number `index`, reusing their memory."""
        return self._steps[index < self.spec.sampling.opening_blocks](self._weights, clients, feed)

    def run(self, clients: Client, feeds: Iterable[Feed]) -> Iterator[jax.Array]:
        """Yields each block's latents [N, 4, H, W, C], from the start of a round."""
        for index, feed in enumerate(feeds):
            clients = self.step(clients, feed, index)
            yield clients.recent.latents[:, -BLOCK:]
