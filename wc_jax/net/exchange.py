"""What a peer tells the others and learns from them in each block: states, tallies, bank updates and memory."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from wc_jax.client.client import Client
from wc_jax.client.fighting import Heard
from wc_jax.client.scene import BankUpdate
from wc_jax.client.window import MemoryBlock
from wc_jax.net import dead_reckoning, messages
from wc_jax.net.inbox import Inbox, PeerState
from wc_jax.net.links import Links
from wc_jax.net.messages import Kind, MessageCodec, Payload
from wc_jax.net.session_config import Keys, SessionConfig
from wc_jax.world.bank import NOTHING, Entry
from wc_jax.world.floor import Floor
from wc_jax.world.frames import stack
from wc_jax.world.table import PlayerTable, absent
from wc_jax.world.tally import Tally

_HOLDING = 8  # The video frames for which a silent player is taken to hold its keys.
_FETCHES_AHEAD = 2  # The most entries that are fetched ahead in a block, whatever the number of peers.


class Source(NamedTuple):
    """Where a frame of a memory comes from."""

    slot: int
    block: int
    frame: int


Choose = Callable[[float, bool], list[Source]]
"""Returns the memory for some blocks from now, from all entries or only those at hand. It may be empty."""


class Fetched(NamedTuple):
    """The memory that a peer has at hand for its next block, if any, with the source of its first frame."""

    owner: int = NOTHING
    block: int = NOTHING
    payload: Payload | None = None


class Exchange:
    """One peer's side of the protocol, with its sockets. It runs nothing of the model."""

    def __init__(
        self, config: SessionConfig, client: Client, slot: int, *, keys: Keys | None, latent_space: str
    ) -> None:
        self.codec = MessageCodec(client, latent_space, (config.mode, config.round, config.slots))
        self.inbox = Inbox(config, slot, self.codec)
        self.links = Links(config, slot, keys, self.codec, self.inbox)
        self.lockstep = config.mode == "lockstep"
        self.patience = config.patience * self.codec.clock.block_seconds
        self._slot = slot
        self._own_updates = PeerState()  # They are applied like a peer's.

    def _peers(self) -> dict[int, PeerState]:
        return self.inbox.peers if self.lockstep else self.inbox.present()

    def publish(self, number: int, own: PlayerTable) -> None:
        """Broadcasts the player's `own` states for block `number`."""
        self.links.broadcast(Kind.PLAYER_STATE, number, messages.player_payload(own))

    def publish_tally(self, tally: Tally) -> None:
        """Broadcasts the player's tally after a block."""
        self.links.broadcast(Kind.TALLY, int(tally.block), messages.tally_payload(tally))

    def tallies(self, number: int) -> Heard:
        """Returns the other peers' newest tallies as block `number` begins."""
        players = self.codec.game.players
        blank = Tally.blank(players)
        if self.lockstep:
            self.inbox.wait_for_all(lambda _, peer: int((peer.tally or blank).block) >= number - 1)
        sent = {slot: peer.tally or blank for slot, peer in self._peers().items() if peer.tally or self.lockstep}
        return Heard(stack(sent.get(slot, blank) for slot in range(players)), np.isin(np.arange(players), list(sent)))

    def bank_updates(self, owners: Sequence[int], before: int) -> list[BankUpdate]:
        """Takes the updates of the blocks `before` a number, in rounds with a row for each of the `owners`.

        There is at least one round. It drops the entries of those who are not present.
        """
        blank = self.codec.blank(Kind.BANK_UPDATE)
        blank |= {"entry": blank["entry"] + NOTHING, "held": blank["held"] + NOTHING}
        peers = self._peers() | {self._slot: self._own_updates}
        rows = [peers.get(slot, PeerState()) for slot in owners]
        with self.inbox.changed:
            queues = [[peer.updates.pop(n) for n in sorted(peer.updates) if n < before] for peer in rows]
            held = np.stack([blank["held"] if peer.held is None else peer.held for peer in rows])
        rounds = []
        for payloads in list(itertools.zip_longest(*queues, fillvalue=blank)) or [(blank,) * len(rows)]:
            block, cameras, depth = (np.stack([x[name] for x in payloads]) for name in ("entry", "cameras", "depth"))
            rounds.append(BankUpdate(Entry(block, cameras, depth.astype(np.float32)), held))
        return rounds

    def states(self, number: int, like: PlayerTable, floor: Floor | None) -> dict[int, PlayerTable]:
        """Returns each other peer's rows of the player table for block `number`, by slot.

        They are as it sent them, or extrapolated from an earlier block. A peer that is silent for too long is absent.
        """
        game = self.codec.game

        def of_peer(peer: PeerState | None) -> PlayerTable:
            with self.inbox.changed:
                sent = dict(peer.states) if peer else {}
            last = max((n for n in sent if n <= number), default=min(sent, default=-math.inf))
            if number - last > self.inbox.silent_blocks:
                return absent(game, like)
            states = messages.player_table(sent[int(last)])
            if last < number:
                self.inbox.counts["guessed_columns"] += 1
            for gap in range(number - int(last)):
                holding = gap * self.codec.clock.block_frames < _HOLDING
                states = dead_reckoning.extrapolate_peer(game, states, floor, holding=holding)
            return states

        peers = self._peers()
        return {slot: of_peer(peers.get(slot)) for slot in self.inbox.peers}

    def fetch(self, slot: int, block: int) -> None:
        """Asks a peer for a bank entry, unless it is cached or on its way. The answer arrives in `inbox`."""
        if self.inbox.want(slot, block):
            self.links.send(slot, Kind.FETCH, block, {})

    def _fetch_ahead(self, choose: Choose, slow: dict[int, float], wanted: list[Source]) -> None:
        """Asks peers that are `slow`, by their round trips, for the entries that will help when the answers arrive.

        The player may not go on as expected, so the entries that are `wanted` for the present block come next.
        """
        lead = math.ceil(min(max(slow.values()), 1) / self.codec.clock.block_seconds)
        useful = dict.fromkeys(source[:2] for source in choose(float(lead), False) + wanted)
        lacking = ((slot, block) for slot, block in useful if slot in slow and self.inbox.lacks(slot, block))
        for slot, block in itertools.islice(lacking, _FETCHES_AHEAD):
            self.fetch(slot, block)

    def _put_together(self, sources: list[Source]) -> Fetched:
        """Returns the memory whose frames have these `sources`, unless one of them is not at hand."""
        frames = [
            {name: rows[frame] for name, rows in payload.items()}
            for slot, block, frame in sources
            if (payload := self.inbox.at_hand(slot, block))
        ]
        return Fetched(*sources[0][:2], stack(frames)) if len(frames) == self.codec.clock.block else Fetched()

    def wait_for_peers(self, number: int, began: float, choose: Choose | None) -> Fetched:
        """Asks for the entries of the best memory, and waits for them and for the peers' states of block `number`.

        If one does not come in time, the result is the best memory from the entries that are at hand.
        """
        wanted = choose(0.0, False) if choose else []
        present = {} if self.lockstep else self.inbox.present()
        slow = {slot: peer.round_trip for slot, peer in present.items() if peer.round_trip > self.patience}
        if slow and choose:
            self._fetch_ahead(choose, slow, wanted)
        awaited = {(slot, block) for slot, block, _ in wanted if slot in self.inbox.peers and slot not in slow}
        for entry in awaited:
            self.fetch(*entry)

        def has(slot: int, peer: PeerState) -> bool:
            answered = all(block in peer.gone or peer.fetched.get(block) for owner, block in awaited if owner == slot)
            return answered and (max(peer.states, default=NOTHING) >= number or slow.get(slot, 0) > 2 * self.patience)

        if self.lockstep:
            self.inbox.wait_for_all(has)
        else:
            self.inbox.wait_until(began + self.patience, has)
        fetched = self._put_together(wanted)
        if choose and wanted and not fetched.payload:
            self.inbox.counts["missed_fetches"] += 1
            return self._put_together(choose(0.0, True))
        return fetched

    def share(self, number: int, update: BankUpdate, block: MemoryBlock) -> None:
        """Keeps a generated block to serve, and broadcasts its bank update."""
        payload: Payload = {
            "entry": update.entry.block,
            "cameras": update.entry.cameras,
            "depth": update.entry.depth,
            "held": update.held,
        }
        self.inbox.keep(number, messages.block_payload(block), update.held)
        self.links.broadcast(Kind.BANK_UPDATE, number, payload)
        self._own_updates = PeerState(updates={number: payload}, held=payload["held"])
        if self.lockstep:  # After the last block too, so that nobody leaves while another may still fetch.
            self.inbox.wait_for_all(lambda _, peer: peer.last_update >= number)

    def traffic(self, seconds: float) -> dict[str, object]:
        """Returns the Mbit/s received in a session of `seconds`, and the counts of fetches, delays and drops."""
        rates = {kind: 8e-6 * size / seconds for kind, size in dict(self.links.received).items()}
        fetched = rates.pop(Kind.BLOCK, 0.0)
        totals = {"pushed_mbps": round(sum(rates.values()), 4), "fetched_mbps": round(fetched, 4)}
        return totals | self.inbox.counts | {"dropped": dict(self.links.dropped)}
