"""What a peer has heard from the others and what it can serve them, in bounded memory, and their block clock."""

import dataclasses
import math
import sys
import threading
import time
from collections.abc import Callable

import numpy as np

from wc_jax.arrays import Array
from wc_jax.errors import InputError
from wc_jax.net.messages import MAX_BLOCK, Kind, Message, MessageCodec, Payload, Refused
from wc_jax.net.session_config import SessionConfig
from wc_jax.world.bank import NOTHING
from wc_jax.world.tally import Tally

# These spans are in video frames, so that a model with short blocks is no less patient.
_SILENCE = 64  # A peer that is silent for this long counts as gone. Its messages of that span are kept.
_LISTENING = 24  # How long a new peer listens for the others' clock before it starts its own.
_CORRECTION = 16  # A client that corrects its position may jump as far as it could run in this time.

_FALLING = 4  # How many times as fast as it can run a player may move up or down.
_GREETINGS = 4  # After this many slow ones in a row, a link counts as slow.
_CACHED = 64  # The entries fetched from each peer that are kept.
_MAX_LEAD = 3600.0  # Seconds. A peer that has a clock follows none that is farther ahead.
_CLOCK_SLACK = 0.05  # Seconds by which a peer's clock must lead to be followed, or jitter would push both forward.


@dataclasses.dataclass
class PeerState:
    """What has been heard from one peer since it last started."""

    epoch: int = 0
    time: float = -math.inf  # Of its last message.
    round_trips: tuple[float, ...] = ()  # Of the last few greetings, in seconds.
    shortest_trip: float = math.inf  # Of all, which tells the time best.
    states: dict[int, Payload] = dataclasses.field(default_factory=dict)
    updates: dict[int, Payload] = dataclasses.field(default_factory=dict)  # Bank updates not yet applied.
    last_update: int = NOTHING  # The block of its newest bank update.
    held: np.ndarray | None = None  # The blocks in its local bank, by that update.
    fetched: dict[int, Payload | None] = dataclasses.field(default_factory=dict)  # None until it has come.
    tally: Tally | None = None  # Its newest.
    gone: tuple[int, ...] = ()  # The last few blocks that it could not serve.
    asked: dict[int, float] = dataclasses.field(default_factory=dict)  # When each of `fetched` was last asked for.

    @property
    def round_trip(self) -> float:
        """The seconds that an answer takes lately. A single late one does not count."""
        return min(self.round_trips, default=math.inf)


class Inbox:
    """The state that a peer's socket thread and its generating thread share.

    Attributes:
        changed: Guards all other state, and is notified of every message.
        silent_blocks: The number of blocks after which a silent peer counts as gone.
        peers: What has been heard from each other peer, by slot.
        own: The blocks that this peer serves, by number.
        zero: The monotonic time at which block 0 began.
        refusals: Why a peer's messages were last refused, by slot.
        counts: The counts of fetches and delays, for a session's summary.
    """

    def __init__(self, config: SessionConfig, slot: int, codec: MessageCodec) -> None:
        self._config = config
        self._codec = codec
        self._clock = codec.clock
        self.silent_blocks = max(_SILENCE // codec.clock.block_frames, 2)
        self.changed = threading.Condition()
        self.peers = {other: PeerState() for other in config.slots if other != slot}
        self.own: dict[int, Payload] = {}
        self._held: Array = np.zeros(0)
        self.zero = math.inf
        self.refusals: dict[int, str] = {}
        self.counts = dict.fromkeys(("fetches", "cached", "missed_fetches", "guessed_columns", "late_blocks"), 0)

    def deliver(self, message: Message) -> tuple[Kind, Payload] | None:
        """Takes in a checked message, and returns the kind and the payload of any answer. It may raise `Refused`."""
        kind, slot, epoch, _, block, payload = message
        now = time.monotonic()
        with self.changed:
            self.changed.notify_all()
            if self.peers[slot].epoch != epoch:
                if self.peers[slot].epoch and self._config.mode == "lockstep":
                    self.note_refusal(slot, "has started again, which lockstep cannot follow; start all again")
                self.peers[slot] = PeerState(epoch)
            peer = self.peers[slot]
            peer.time = now
            if kind == Kind.HELLO and not payload["times"][1]:
                return Kind.HELLO, self._codec.hello(now, payload["times"][0])
            if kind == Kind.FETCH:
                return (Kind.BLOCK, self.own[block]) if block in self.own else (Kind.GONE, {})
            if kind == Kind.HELLO:
                peer.round_trips = (*peer.round_trips, max(now - float(payload["times"][1]), 0))[-_GREETINGS:]
                peer.shortest_trip = min(peer.shortest_trip, peer.round_trip)
            elif kind == Kind.PLAYER_STATE:
                self._take_state(peer, block, payload, now)
            elif kind == Kind.BANK_UPDATE:
                self._add(peer.updates, block, payload)
                if block > peer.last_update:
                    peer.last_update = block
                    peer.held = payload["held"]
            elif kind == Kind.TALLY:
                if peer.tally is None or block > peer.tally.block:
                    peer.tally = Tally(np.int32(block), **payload)
            elif kind == Kind.GONE:
                peer.gone = (*peer.gone, block)[-self._clock.block :]
            elif block in peer.fetched:
                peer.fetched[block] = payload
        return None

    def _add(self, newest: dict[int, Payload], block: int, payload: Payload) -> None:
        """Stores a block's payload, and drops the oldest if there are too many."""
        newest[block] = payload
        if len(newest) > self.silent_blocks:
            del newest[min(newest)]

    def _may_have_respawned(self, peer: PeerState, block: int) -> bool:
        """Returns whether a peer was dead when it last sent its states, or a round has begun by `block`."""
        last = max(peer.states)
        if not (rule := self._codec.game.combat):
            return False
        length = self._clock.blocks(rule.round_seconds)
        return not peer.states[last]["path_alive"].all() or last // length != block // length

    def _take_state(self, peer: PeerState, block: int, payload: Payload, now: float) -> None:
        """Stores a peer's states for a block, unless it has jumped too far, and follows its clock if that leads."""
        game = self._codec.game
        lead = self.zero + block * self._clock.block_seconds - now
        if self._config.mode == "latest" and _MAX_LEAD < lead < math.inf:
            raise Refused("too_early", "is over an hour ahead of this peer's clock; start this peer again to follow it")
        if self._config.mode == "latest" and peer.states and not self._may_have_respawned(peer, block):
            last = max(peer.states)
            jump = np.linalg.norm((payload["path"][0, 0] - peer.states[last]["path"][0, 0]) / (1, 1, _FALLING))
            if jump > (_CORRECTION + abs(block - last) * self._clock.block_frames) / game.fps * game.speed_limit:
                raise Refused("too_fast", "jumped farther than the game allows")
        self._add(peer.states, block, payload)
        # No peer sends before its clock says so. All follow the clock that is farthest ahead.
        zero = now - (peer.shortest_trip / 2 if peer.shortest_trip < 1 else 0) - block * self._clock.block_seconds
        if zero < self.zero - _CLOCK_SLACK and block < MAX_BLOCK // 2:  # Nobody may run the clock out.
            self.zero = zero

    def note_refusal(self, slot: int, remark: str) -> None:
        """Notes why a peer's messages are refused. In "latest" mode, the first reason for each peer is printed."""
        with self.changed:
            if slot not in self.refusals and self._config.mode == "latest":
                print(f"Refusing messages: the peer in slot {slot} {remark}", file=sys.stderr, flush=True)
            self.refusals[slot] = remark
            self.changed.notify_all()

    def next_block(self, last: int) -> tuple[int, float]:
        """Sleeps until the block after `last` is due. Returns the current block's number, and when it began."""
        seconds = self._clock.block_seconds
        if last == NOTHING:
            time.sleep(_LISTENING / self._clock.fps if self.peers else 0)
            with self.changed:
                self.zero = min(self.zero, time.monotonic())
                last = math.ceil((time.monotonic() - self.zero) / seconds - 0.01) - 1
        while (early := self.zero + (last + 1) * seconds - time.monotonic()) > 0:
            time.sleep(min(early, 0.1))  # The clock may move forward meanwhile.
        number = max(last + 1, int((time.monotonic() - self.zero) / seconds))  # A slow peer skips blocks.
        self.counts["late_blocks"] += number - last - 1
        return min(number, MAX_BLOCK), self.zero + number * seconds

    def present(self) -> dict[int, PeerState]:
        """Returns the peers that are playing and have been heard lately, by slot."""
        since = time.monotonic() - self.silent_blocks * self._clock.block_seconds
        with self.changed:
            return {slot: peer for slot, peer in self.peers.items() if peer.states and peer.time > since}

    def lacks(self, slot: int, block: int) -> bool:
        """Returns whether a peer's bank entry is neither here nor on its way."""
        with self.changed:
            peer = self.peers[slot]
            waited = time.monotonic() - peer.asked.get(block, -math.inf)
            # In lockstep nothing is lost, but the answer may have been that the entry is gone.
            is_overdue = self._config.mode == "lockstep" or waited >= min(2 * peer.round_trip, 2)
            return peer.fetched.get(block) is None and is_overdue

    def want(self, slot: int, block: int) -> bool:
        """Notes that a peer's bank entry is wanted. Returns whether it is to be asked for, because it `lacks` it."""
        with self.changed:
            peer = self.peers[slot]
            is_lacking = self.lacks(slot, block)
            peer.fetched[block] = peer.fetched.pop(block, None)
            if len(peer.fetched) > _CACHED:
                oldest = next(iter(peer.fetched))
                del peer.fetched[oldest]
                peer.asked.pop(oldest, None)
            self.counts["fetches" if is_lacking else "cached"] += 1
            if is_lacking:
                peer.asked[block] = time.monotonic()
            return is_lacking

    def at_hand(self, slot: int, block: int) -> Payload | None:
        """Returns a bank entry if it is this peer's own or has been fetched."""
        return (self.peers[slot].fetched if slot in self.peers else self.own).get(block)

    def keep(self, block: int, payload: Payload, held: Array) -> None:
        """Stores a new block to serve, and drops those that the local bank no longer lists as `held`.

        One that was just evicted stays for one more block, as a peer may be about to ask for it.
        """
        with self.changed:
            self.own = {n: kept for n, kept in self.own.items() if n in held or n in self._held} | {block: payload}
            self._held = held

    def wait_until(self, deadline: float, has: Callable[[int, PeerState], bool]) -> None:
        """Returns at `deadline`, or sooner if each peer that is present `has` sent what is wanted."""
        with self.changed:
            self.changed.wait_for(lambda: all(has(*row) for row in self.present().items()), deadline - time.monotonic())

    def wait_for_all(self, has: Callable[[int, PeerState], bool]) -> None:
        """Waits until every peer `has` sent what is wanted, for lockstep. Raises if one is stuck or refused."""
        began = time.monotonic()
        with self.changed:
            while late := [slot for slot, peer in self.peers.items() if not has(slot, peer)]:
                for slot in late:
                    if slot in self.refusals:
                        raise InputError(f"the peer in slot {slot} {self.refusals[slot]}")
                    if time.monotonic() - began > self._config.timeout:
                        raise InputError(
                            f"the peer in slot {slot} has not gone on for {self._config.timeout:g} s; "
                            "check that it runs with the same session file, or raise timeout there"
                        )
                self.changed.wait(0.5)
