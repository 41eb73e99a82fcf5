"""One client on a network. It runs the same `Client` as a mesh session, and carries its messages over `Links`."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from wc_jax.client import scene
from wc_jax.client.client import Client, ClientState, Draft, Weights
from wc_jax.client.mesh_driver import BlockInputs
from wc_jax.client.replay import Replay
from wc_jax.models import serving
from wc_jax.net import dead_reckoning, messages, programs
from wc_jax.net.inbox import Inbox, PeerState
from wc_jax.net.links import Links
from wc_jax.net.messages import Kind, MessageCodec, Payload
from wc_jax.net.session_config import Keys, SessionConfig
from wc_jax.parallel.mesh import peer_mesh
from wc_jax.world.bank import NOTHING, Entry
from wc_jax.world.floor import Floor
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
    draft: Draft  # The same block on the devices.


Revise = Callable[[float | None], BlockInputs | None]
"""Waits for new controls of the open block, and returns them, or else None by the time that it is given.

Just before the block's first version it is given no time, and must answer at once.
"""

_HOLDING = 8  # The video frames for which a silent player is taken to hold its keys.
_FETCHES_AHEAD = 2  # The most entries that are fetched ahead in a block, whatever the number of peers.


def _with_rows(table: PlayerTable, players: dict[int, PlayerTable]) -> PlayerTable:
    """Returns a copy of `table` with the rows of some `players`, by slot."""
    table = jax.tree.map(np.array, table)
    for slot, states in players.items():
        for rows, row in zip(jax.tree.leaves(table), jax.tree.leaves(states), strict=True):
            rows[:, slot] = row
    return table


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
        mesh: Mesh | None = None,
        owners: Sequence[int] = (),
    ) -> None:
        """Starts the client at frame 0 of `start`, which has this one client.

        That frame is the round's first for everyone, also for a peer that joins late. `latent_space` is the
        autoencoder's fingerprint, which all peers must share. The client runs on `mesh`, or else on the first device.
        Its bank has room for the session's slots and any other `owners`, so that sessions of any size compile once.
        """
        self.config = config
        self.client = client
        self.slot = int(start.infos.slot[0])
        self._mesh = mesh or peer_mesh(0)
        self.weights = jax.device_put(weights, serving.shardings(weights, self._mesh))
        self._start = start
        self._owners = sorted({*config.slots, *owners})
        self._lockstep = config.mode == "lockstep"
        self.codec = MessageCodec(client, latent_space, (config.mode, config.round, config.slots))
        self.inbox = Inbox(config, self.slot, self.codec)
        self.links = Links(config, self.slot, keys, self.codec, self.inbox)
        self.lag = 0.0  # The fraction of each block for which it leaves the processor to others before generating.
        self.state = self._started()
        walls = self.state.loop and self.state.loop.walls
        self._floor = jax.tree.map(jnp.copy, walls) if isinstance(walls, Floor) else None
        self._own_updates = PeerState()  # Its own bank updates, which are applied like a peer's.

    def _started(self) -> ClientState:
        start = self._start
        info, latent, inputs = take((start.infos, start.first_latents, start.at(slice(1)).inputs), 0)
        table = take(start.players, slice(1))
        options = {"owners": len(self._owners), "seed": self.config.seed}
        state = programs.start(self.client, self.weights, info, latent, inputs, table, **options)
        return jax.device_put(state, NamedSharding(self._mesh, P()))

    def warm_up(self) -> tuple[float, Draft]:
        """Compiles all that a block needs, by playing alone. Returns a block's seconds, and its draft."""
        state = self._started()
        block = next(self._start.by_block())
        seconds = []
        for opening in (self.client.is_opening(0), False, False, False):
            began = time.perf_counter()
            run = programs.for_block(self.client, self._mesh, opening=opening)
            planned, own = run.plan(run.review(state._replace(scene=None), 0), take(block.own, 0))
            own = jax.device_get(own)
            if state.scene and not opening:
                run.retrieve(planned._replace(scene=state.scene), own, 0.0)
            table = self._table(0, own, block.bystanders, glides=True)
            arguments = self.weights, planned, take(block.inputs, 0), table, self._memory(block, None, opening=opening)
            draft = run.draft(*arguments, run.prefill(*arguments))
            state, _ = run.commit(self.weights, planned, state.scene, draft)
            state = jax.block_until_ready(self._received(state, {}) if state.scene else state)
            seconds.append(time.perf_counter() - began)
        if not self._lockstep:
            dead_reckoning.extrapolate_peer(self.client.spec.game, own, self._floor, holding=True)
        return min(seconds), draft

    def _memory(self, block: BlockInputs, fetched: Payload | None, *, opening: bool) -> tuple | None:
        """Returns a `fetched` entry as the client takes it."""
        if opening or not self.client.shares_scene:
            return None
        payload = fetched or self.codec.blank(Kind.BLOCK)
        return messages.memory_from_payload(payload, take(block.inputs.controls, 0)), fetched is not None

    def _received(self, state: ClientState, peers: dict[int, PeerState], before: float = math.inf) -> ClientState:
        """Applies the bank updates of blocks `before` a number, and drops the entries of all who are not `peers`."""
        blank = self.codec.blank(Kind.BANK_UPDATE)
        blank |= {"entry": blank["entry"] + NOTHING, "held": blank["held"] + NOTHING}
        rows = [peers.get(slot, PeerState()) for slot in self._owners]
        with self.inbox.changed:
            queues = [[peer.updates.pop(n) for n in sorted(peer.updates) if n < before] for peer in rows]
            held = np.stack([blank["held"] if peer.held is None else peer.held for peer in rows])
        for payloads in list(itertools.zip_longest(*queues, fillvalue=blank)) or [(blank,) * len(rows)]:
            block, cameras, depth = (
                np.stack([payload[name] for payload in payloads]) for name in ("entry", "cameras", "depth")
            )
            updates = scene.BankUpdate(Entry(block, cameras, depth.astype(np.float32)), held)
            state = programs.receive(self.client, state, np.array(self._owners), updates)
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
            holding = gap * self.client.spec.clock.block_frames < _HOLDING
            states = dead_reckoning.extrapolate_peer(game, states, self._floor, holding=holding)
        return states

    def fetch(self, slot: int, block: int) -> None:
        """Asks a peer for a bank entry, unless it is cached or on its way. The answer arrives in `inbox`."""
        if self.inbox.want(slot, block):
            self.links.send(slot, Kind.FETCH, block, {})

    def _ranked(self, state: ClientState, own: PlayerTable, lead: float = 0.0) -> list[tuple[int, int]]:
        """Returns the owner and the number of each entry that would help `lead` blocks from now, the best first."""
        retrieve = programs.for_block(self.client, self._mesh, opening=False).retrieve
        choice, blocks = jax.device_get(retrieve(state, own, lead))
        if choice.owner == NOTHING:
            return []
        rows, places = np.nonzero(choice.scores)
        order = np.lexsort((-blocks[rows, places], -choice.scores[rows, places]))
        others = zip(rows[order], blocks[rows, places][order], strict=True)
        return [(self._owners[row], int(block)) for row, block in [(choice.owner, choice.block), *others]]

    def _fetch_ahead(
        self, state: ClientState, own: PlayerTable, slow: dict[int, float], ranked: list[tuple[int, int]]
    ) -> None:
        """Asks peers that are `slow`, by their round trips, for the entries that will help when the answers arrive.

        The player may not go on as expected, so the entries that are `ranked` for the present block come next.
        """
        lead = math.ceil(min(max(slow.values()), 1) / self.client.spec.clock.block_seconds)
        useful = dict.fromkeys(self._ranked(state, own, float(lead)) + ranked)
        lacking = ((slot, block) for slot, block in useful if slot in slow and self.inbox.lacks(slot, block))
        for slot, block in itertools.islice(lacking, _FETCHES_AHEAD):
            self.fetch(slot, block)

    def _exchange(
        self, number: int, state: ClientState, own: PlayerTable, *, opening: bool, deadline: float
    ) -> tuple[int, int, Payload | None]:
        """Publishes the client's `own` states, asks for a memory block, and waits for the peers.

        Returns the memory's owner, its block number and its payload, or NOTHING twice and None if there is none. If the
        best entry does not come in time, it is the best of those that are at hand.
        """
        self.links.broadcast(Kind.PLAYER_STATE, number, messages.player_payload(own))
        ranked = self._ranked(state, own) if state.scene and not opening else []
        owner, block = ranked[0] if ranked else (NOTHING, NOTHING)
        patience = self.config.patience * self.client.spec.clock.block_seconds
        present = {} if self._lockstep else self.inbox.present()
        slow = {slot: peer.round_trip for slot, peer in present.items() if peer.round_trip > patience}
        if slow and state.scene and not opening:
            self._fetch_ahead(state, own, slow, ranked)
        if owner in self.inbox.peers.keys() - slow.keys():
            self.fetch(owner, block)

        def has(slot: int, peer: PeerState) -> bool:
            answered = slot != owner or slot in slow or peer.gone == block or peer.fetched.get(block) is not None
            return answered and (max(peer.states, default=NOTHING) >= number or slow.get(slot, 0) > 2 * patience)

        if self._lockstep:
            self.inbox.wait_for_all(has)
        else:
            self.inbox.wait_until(deadline, has)
        if ranked and not self.inbox.at_hand(owner, block):
            self.inbox.counts["missed_fetches"] += 1
        at_hand = ((*entry, found) for entry in ranked if (found := self.inbox.at_hand(*entry)))
        return next(at_hand, (NOTHING, NOTHING, None))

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

    def _table(self, number: int, own: PlayerTable, bystanders: PlayerTable, *, glides: bool) -> PlayerTable:
        """Returns the player table of block `number`: the `bystanders`, with every client's rows filled in."""
        peers = self._peers()
        rows = {slot: self._states_of(peers.get(slot), number, own) for slot in self.inbox.peers}
        table = _with_rows(bystanders, rows | {self.slot: own})
        if self._lockstep:
            return table
        before = self.state.context.latest.players
        game = self.client.spec.game
        return jax.device_get(dead_reckoning.joined_up(game, table, before, self.slot, self._floor, glides=glides))

    def play(self, blocks: Iterator[BlockInputs], revise: Revise | None = None) -> Iterator[PeerOutput]:
        """Generates and yields a block for each of `blocks`, read as that block begins. The links must be open.

        With `revise`, a block stays open until the next is due. Whenever its controls change it is denoised again, from
        the same KV cache and noise, and yielded again. Only its last version becomes part of the past.
        """
        number = NOTHING
        seconds = self.client.spec.clock.block_seconds
        for count in itertools.count():
            last = number
            number, began = (count, 0.0) if self._lockstep else self.inbox.next_block(number)
            if (block := next(blocks, None)) is None:
                return
            opening = self.client.is_opening(count)
            run = programs.for_block(self.client, self._mesh, opening=opening)
            if self.state.scene:
                self.state = self._received(self.state, self._peers() | {self.slot: self._own_updates}, number)
            reviewed = run.review(self.state._replace(scene=None), number)
            planned, own = run.plan(reviewed, take(block.own, 0))
            own = jax.device_get(own)
            deadline = began + self.config.patience * seconds
            whole = planned._replace(scene=self.state.scene)
            owner, entry, fetched = self._exchange(number, whole, own, opening=opening, deadline=deadline)
            time.sleep(max(began + self.lag * seconds - time.monotonic(), 0))

            table = self._table(number, own, block.bystanders, glides=number == last + 1)
            memory = self._memory(block, fetched, opening=opening)
            remembered = (owner, entry), fetched["latents"] if fetched else None
            prefill = run.prefill(self.weights, planned, take(block.inputs, 0), table, memory)
            newer = None
            if revise:  # What was pressed during the prefill still gets into the first version.
                jax.block_until_ready(prefill)
                newer = revise(None)
            while True:
                if newer:
                    block = newer
                    planned, own = run.plan(reviewed, take(block.own, 0))
                    own = jax.device_get(own)
                    self.links.broadcast(Kind.PLAYER_STATE, number, messages.player_payload(own))
                    table = _with_rows(table, {self.slot: own})
                draft = run.draft(self.weights, planned, take(block.inputs, 0), table, memory, prefill)
                if not revise:
                    break
                latents, restarts = jax.device_get((draft.context.latest.latents, draft.context.restarts))
                if not np.isfinite(latents).all():  # The video stands still, as it will once the block is committed.
                    latents = np.broadcast_to(self.state.context.latest.latents[-1], latents.shape)
                yield PeerOutput(number, latents, table, *remembered, int(restarts), draft)
                if not (newer := revise(began + seconds)):
                    break

            self.state, results = run.commit(self.weights, planned, self.state.scene, draft)
            latents, restarts, update, stored = jax.device_get(results)
            if update:
                self._share(number, update, stored)
            if not revise:
                yield PeerOutput(number, latents, table, *remembered, int(restarts), draft)

    def traffic(self, seconds: float) -> dict[str, Any]:
        """Returns the Mbit/s received in a session of `seconds`, and the counts of fetches, delays and drops."""
        rates = {kind: 8e-6 * size / seconds for kind, size in dict(self.links.received).items()}
        fetched = rates.pop(Kind.BLOCK, 0.0)
        totals = {"pushed_mbps": round(sum(rates.values()), 4), "fetched_mbps": round(fetched, 4)}
        return totals | self.inbox.counts | {"dropped": dict(self.links.dropped)}
