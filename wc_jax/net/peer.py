"""One client on a network. It runs the same `Client` as a mesh session, and carries its messages over `Links`."""

import functools
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.client import scene
from wc_jax.client.block import PlayerInputs
from wc_jax.client.client import Client, ClientState, Weights
from wc_jax.client.mesh_driver import BlockInputs
from wc_jax.client.replay import Replay
from wc_jax.net import dead_reckoning, messages
from wc_jax.net.inbox import Inbox, PeerState
from wc_jax.net.links import Links
from wc_jax.net.messages import Kind, MessageCodec, Payload
from wc_jax.net.session_config import Keys, SessionConfig
from wc_jax.world.bank import NOTHING, Entry
from wc_jax.world.frames import take
from wc_jax.world.table import PlayerTable, absent


class PeerOutput(NamedTuple):
    """One generated block, on the host."""

    number: int  # On the session's clock.
    latents: np.ndarray  # [K, H, W, C]
    players: PlayerTable  # [K, P, ...], as this client drew them
    retrieved: tuple[int, int]  # The slot of the memory's owner and its block number, or NOTHING.
    memory: np.ndarray | None  # Its latents.
    restarts: int  # How many of its blocks so far were not finite.


@functools.partial(jax.jit, static_argnames=("client", "opening"), donate_argnames="state")
def _publish(
    client: Client, state: ClientState, own: PlayerTable, number: int, *, opening: bool
) -> tuple[ClientState, PlayerTable]:
    context = state.context.replace(blocks=jnp.full_like(state.context.blocks, number))
    return client.publish(state._replace(context=context), own, opening=opening)


@functools.partial(jax.jit, static_argnames=("client", "opening", "lockstep"), donate_argnames="state")
def _generate(
    client: Client,
    weights: Weights,
    state: ClientState,
    inputs: PlayerInputs,
    table: PlayerTable,
    *,
    memory: Any,
    opening: bool,
    lockstep: bool,
) -> tuple[ClientState, tuple]:
    context = state.context
    if not lockstep and (before := context.latest.players.history):
        table = dead_reckoning.with_missed_turns(client.spec.game, table, before, context.info.slot)
    state, update = client.generate(weights, state, inputs, table, memory, opening=opening)
    context = state.context
    return state, (context.latest.latents, context.restarts, update, scene.latest_block(context))


_start = jax.jit(Client.start, static_argnames=("self", "owners"))
_retrieve = jax.jit(Client.retrieve, static_argnums=0)
_receive = jax.jit(Client.receive, static_argnums=0, donate_argnums=1)


class Peer:
    """One client of a networked session, with its sockets."""

    def __init__(
        self,
        config: SessionConfig,
        client: Client,
        weights: Weights,
        start: Replay,
        *,
        keys: Keys | None,
        latent_space: str,
    ) -> None:
        """Starts the client at frame 0 of `start`, which has this one client.

        That frame is the round's first for everyone, also for a peer that joins late. `latent_space` is the
        autoencoder's fingerprint, which all peers must share.
        """
        self.config = config
        self.client = client
        self.slot = int(start.infos.slot[0])
        self.weights = jax.device_put(weights)
        self._start = start
        self._lockstep = config.mode == "lockstep"
        self.codec = MessageCodec(client, latent_space, (config.mode, config.round, config.slots))
        self.inbox = Inbox(config, self.slot, self.codec)
        self.links = Links(config, self.slot, keys, self.codec, self.inbox)
        self.lag = 0.0  # The fraction of each block for which it leaves the processor to others before generating.
        self.state = self._started()
        self._own_updates = PeerState()  # Its own bank updates, which are applied like a peer's.

    def _started(self) -> ClientState:
        start = self._start
        info, latent, inputs = take((start.infos, start.first_latents, start.at(slice(1)).inputs), 0)
        table = take(start.players, slice(1))
        owners = len(self.config.peers)
        return _start(self.client, self.weights, info, latent, inputs, table, owners=owners, seed=self.config.seed)

    def warm_up(self) -> None:
        """Compiles all that a block needs, by playing alone."""
        state = self._started()
        block = next(self._start.by_block())
        table = take(self._start.players, slice(1, 1 + self.client.spec.block))
        for opening in {self.client.is_opening(0), False}:
            state, own = _publish(self.client, state, take(block.own, 0), 0, opening=opening)
            if state.scene and not opening:
                _retrieve(self.client, state, own)
            state, _ = self._generated(state, block, table, None, opening=opening)
        if state.scene:
            state = self._received(state, {})
        if not self._lockstep:
            dead_reckoning.extrapolate_peer(self.client.spec.game, take(block.own, 0), holding=True)
        jax.block_until_ready(state)

    def _generated(
        self, state: ClientState, block: BlockInputs, table: PlayerTable, fetched: Payload | None, *, opening: bool
    ) -> tuple:
        inputs = take(block.inputs, 0)
        memory = None
        if state.scene and not opening:
            payload = fetched or self.codec.blank(Kind.BLOCK)
            memory = messages.memory_from_payload(payload, inputs.controls), fetched is not None
        options = {"memory": memory, "opening": opening, "lockstep": self._lockstep}
        return _generate(self.client, self.weights, state, inputs, table, **options)

    def _received(self, state: ClientState, peers: dict[int, PeerState], before: float = math.inf) -> ClientState:
        """Applies the bank updates of blocks `before` a number, and drops the entries of all who are not `peers`."""
        blank = self.codec.blank(Kind.BANK_UPDATE)
        blank |= {"entry": blank["entry"] + NOTHING, "held": blank["held"] + NOTHING}
        rows = [peers.get(slot, PeerState()) for slot in self.config.slots]
        with self.inbox.changed:
            queues = [[peer.updates.pop(n) for n in sorted(peer.updates) if n < before] for peer in rows]
            held = np.stack([blank["held"] if peer.held is None else peer.held for peer in rows])
        for payloads in list(itertools.zip_longest(*queues, fillvalue=blank)) or [(blank,) * len(rows)]:
            block, cameras, depth = (
                np.stack([payload[name] for payload in payloads]) for name in ("entry", "cameras", "depth")
            )
            updates = scene.BankUpdate(Entry(block, cameras, depth.astype(np.float32)), held)
            state = _receive(self.client, state, np.array(self.config.slots), updates)
        return state

    def _states_of(self, peer: PeerState | None, number: int, like: PlayerTable) -> PlayerTable:
        """Returns a peer's rows of the player table for block `number`.

        They are as it sent them, or extrapolated from an earlier block. A peer that is silent for too long is absent.
        """
        game = self.client.spec.game
        with self.inbox.changed:
            sent = dict(peer.states) if peer else {}
        last = max((n for n in sent if n <= number), default=min(sent, default=-math.inf))
        if number - last > self.inbox.silent_blocks:
            return absent(game, like)
        states = messages.player_table(sent[int(last)])
        if last < number:
            self.inbox.counts["guessed_columns"] += 1
        for gap in range(number - int(last)):
            states = dead_reckoning.extrapolate_peer(game, states, holding=gap == 0)
        return states

    def fetch(self, slot: int, block: int) -> None:
        """Asks a peer for a bank entry, unless it is cached. The answer arrives in `inbox`."""
        if self.inbox.want(slot, block):
            self.links.send(slot, Kind.FETCH, block, {})

    def _exchange(
        self, number: int, opening: bool, own: PlayerTable, deadline: float
    ) -> tuple[int, int, Payload | None]:
        """Publishes the client's `own` states, asks for a memory block, and waits for the peers.

        Returns the memory's owner, its block number and its payload, or NOTHING twice and None if there is none.
        """
        self.links.broadcast(Kind.PLAYER_STATE, number, messages.player_payload(own))
        owner = block = NOTHING
        if self.state.scene and not opening:
            row, block = map(int, _retrieve(self.client, self.state, own)[:2])
            owner = self.config.slots[row] if row != NOTHING else NOTHING
        if owner in self.inbox.peers:
            self.fetch(owner, block)

        def has(slot: int, peer: PeerState) -> bool:
            answered = slot != owner or peer.gone == block or peer.fetched.get(block) is not None
            return answered and max(peer.states, default=NOTHING) >= number

        if self._lockstep:
            self.inbox.wait_for_all(has)
        else:
            self.inbox.wait_until(deadline, has)
        found = (self.inbox.peers[owner].fetched if owner in self.inbox.peers else self.inbox.own).get(block)
        if owner != NOTHING and found is None:
            self.inbox.counts["missed_fetches"] += 1
        return (owner, block, found) if found else (NOTHING, NOTHING, None)

    def _share(self, number: int, update: scene.BankUpdate, block: Any) -> None:
        """Keeps a generated block to serve, and broadcasts its bank update."""
        payload = {
            "entry": update.entry.block,
            "cameras": update.entry.cameras,
            "depth": update.entry.depth,
            "held": update.held,
        }
        self.inbox.keep(number, messages.block_payload(block), update.held)
        self.links.broadcast(Kind.BANK_UPDATE, number, payload)
        self._own_updates = PeerState(updates={number: payload}, held=update.held)
        if self._lockstep:  # After the last block too, so that nobody leaves while another may still fetch.
            self.inbox.wait_for_all(lambda _, peer: peer.last_update >= number)

    def _peers(self) -> dict[int, PeerState]:
        return self.inbox.peers if self._lockstep else self.inbox.present()

    def _table(self, number: int, own: PlayerTable, bystanders: PlayerTable) -> PlayerTable:
        """Returns the player table of block `number`: the `bystanders`, with every client's rows filled in."""
        table = jax.tree.map(np.array, bystanders)
        peers = self._peers()
        for slot in self.config.slots:
            states = own if slot == self.slot else self._states_of(peers.get(slot), number, own)
            for rows, row in zip(jax.tree.leaves(table), jax.tree.leaves(states), strict=True):
                rows[:, slot] = row
        return table

    def play(self, blocks: Iterator[BlockInputs]) -> Iterator[PeerOutput]:
        """Generates and yields a block for each of `blocks`, read as that block begins. The links must be open."""
        number = NOTHING
        seconds = self.client.spec.clock.block_seconds
        for count in itertools.count():
            number, began = (count, 0.0) if self._lockstep else self.inbox.next_block(number)
            if (block_inputs := next(blocks, None)) is None:
                return
            opening = self.client.is_opening(count)
            if self.state.scene:
                self.state = self._received(self.state, self._peers() | {self.slot: self._own_updates}, number)
            self.state, own = _publish(self.client, self.state, take(block_inputs.own, 0), number, opening=opening)
            own = jax.device_get(own)
            owner, block, fetched = self._exchange(number, opening, own, began + self.config.patience * seconds)
            time.sleep(max(began + self.lag * seconds - time.monotonic(), 0))

            table = self._table(number, own, block_inputs.bystanders)
            self.state, results = self._generated(self.state, block_inputs, table, fetched, opening=opening)
            latents, restarts, update, stored = jax.device_get(results)
            if update:
                self._share(number, update, stored)
            yield PeerOutput(
                number, latents, table, (owner, block), fetched["latents"] if fetched else None, int(restarts)
            )

    def traffic(self, seconds: float) -> dict[str, Any]:
        """Returns the Mbit/s received in a session of `seconds`, and the counts of fetches, delays and drops."""
        rates = {kind: 8e-6 * size / seconds for kind, size in dict(self.links.received).items()}
        fetched = rates.pop(Kind.BLOCK, 0.0)
        totals = {"pushed_mbps": round(sum(rates.values()), 4), "fetched_mbps": round(fetched, 4)}
        return totals | self.inbox.counts | {"dropped": dict(self.links.dropped)}
