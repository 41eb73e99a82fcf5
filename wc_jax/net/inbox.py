"""What a peer has heard from the others and what it can serve them, in bounded room; and their block clock."""

import dataclasses
import math
import sys
import threading
import time
from collections.abc import Callable

import numpy as np

from wc_jax.errors import InputError
from wc_jax.net.messages import MAX_BLOCK, Kind, Message, MessageCodec, Payload, Refused
from wc_jax.net.session_config import SessionConfig
from wc_jax.world.bank import NOTHING

SILENT_BLOCKS = 4  # After which a peer counts as gone.
_KEPT, _CACHED = 4, 64  # Of each peer: its newest columns and notices, and the entries fetched from it.
_LISTEN_BLOCKS = 1.5  # For a clock, before starting one.
_CLOCK_SLACK = 0.05  # Seconds by which a peer's clock must lead to be followed, or jitter would push both forward.


@dataclasses.dataclass
class PeerState:
    """From one epoch of one peer."""

    epoch: int = 0
    time: float = -math.inf  # Of its last message.
    round_trip: float = math.inf  # The shortest.
    states: dict[int, Payload] = dataclasses.field(default_factory=dict)
    updates: dict[int, Payload] = dataclasses.field(default_factory=dict)  # Those not yet taken.
    last_update: int = NOTHING  # The newest notice's block, and its list.
    held: np.ndarray | None = None
    fetched: dict[int, Payload | None] = dataclasses.field(default_factory=dict)  # None until it has come.
    gone: int = NOTHING  # The last block that it could not serve.


def _add(newest: dict[int, Payload], block: int, payload: Payload) -> None:
    newest[block] = payload
    if len(newest) > _KEPT:
        del newest[min(newest)]


class Inbox:
    def __init__(self, config: SessionConfig, slot: int, codec: MessageCodec) -> None:
        self._config = config
        self._codec = codec
        self._opened = time.monotonic()
        self.changed = threading.Condition()  # Guards all else.
        self.peers = {other: PeerState() for other in config.slots if other != slot}
        self.own: dict[int, Payload] = {}
        self._held = np.zeros(0)
        self.zero = math.inf  # When block 0 began.
        self.remarks: dict[int, str] = {}
        self.counts = dict.fromkeys(("fetches", "cached", "missed_fetches", "guessed_columns", "late_blocks"), 0)

    def deliver(self, message: Message) -> tuple[Kind, Payload] | None:
        kind, slot, epoch, _, block, payload = message
        now = time.monotonic()
        with self.changed:
            self.changed.notify_all()
            if self.peers[slot].epoch != epoch:
                if self.peers[slot].epoch and self._config.mode == "lockstep":
                    self.complain(slot, "has started again, which lockstep cannot follow; start all again")
                self.peers[slot] = PeerState(epoch)
            peer = self.peers[slot]
            peer.time = now
            if kind == Kind.HELLO and not payload["times"][1]:
                return Kind.HELLO, self._codec.hello(now, payload["times"][0])
            if kind == Kind.FETCH:
                return (Kind.BLOCK, self.own[block]) if block in self.own else (Kind.GONE, {})
            if kind == Kind.HELLO:
                peer.round_trip = min(peer.round_trip, max(now - float(payload["times"][1]), 0))
            elif kind == Kind.PLAYER_STATE:
                self._take_state(peer, block, payload, now)
            elif kind == Kind.BANK_UPDATE:
                _add(peer.updates, block, payload)
                if block > peer.last_update:
                    peer.last_update = block
                    peer.held = payload["held"]
            elif kind == Kind.GONE:
                peer.gone = block
            elif block in peer.fetched:
                peer.fetched[block] = payload
        return None

    def _take_state(self, peer: PeerState, block: int, payload: Payload, now: float) -> None:
        game = self._codec.game
        if self._config.mode == "latest" and peer.states:
            # Between blocks a client corrects its position, so this allows it a whole block's run more.
            last = max(peer.states)
            jump = np.linalg.norm(payload["path"][0, 0, :2] - peer.states[last]["path"][0, 0, :2])
            if jump > (1 + abs(block - last)) * game.block_seconds * game.speed_limit:
                raise Refused("too_fast", "jumped farther than the game allows")
        _add(peer.states, block, payload)
        # No peer sends before its clock says so. All follow the clock that is farthest ahead.
        zero = now - (peer.round_trip / 2 if peer.round_trip < 1 else 0) - block * game.block_seconds
        if zero < self.zero - _CLOCK_SLACK and block < MAX_BLOCK // 2:  # Nobody may run the clock out.
            self.zero = zero

    def complain(self, slot: int, remark: str) -> None:
        with self.changed:
            if slot not in self.remarks and self._config.mode == "latest":
                print(f"Refusing messages: the peer in slot {slot} {remark}", file=sys.stderr, flush=True)
            self.remarks[slot] = remark
            self.changed.notify_all()

    def next_block(self, last: int) -> tuple[int, float]:
        """Sleeps until the next block on the clock. Returns its number, and when it began."""
        seconds = self._codec.game.block_seconds
        if last == NOTHING:
            time.sleep(_LISTEN_BLOCKS * seconds if self.peers else 0)
            with self.changed:
                self.zero = min(self.zero, time.monotonic())
                last = math.ceil((time.monotonic() - self.zero) / seconds - 0.01) - 1
        while (early := self.zero + (last + 1) * seconds - time.monotonic()) > 0:
            time.sleep(min(early, 0.1))  # The clock may move forward meanwhile.
        number = max(last + 1, int((time.monotonic() - self.zero) / seconds))  # One that is too slow skips numbers.
        self.counts["late_blocks"] += number - last - 1
        return min(number, MAX_BLOCK), self.zero + number * seconds

    def present(self) -> dict[int, PeerState]:
        """Those that are playing, and have been heard lately."""
        since = time.monotonic() - SILENT_BLOCKS * self._codec.game.block_seconds
        with self.changed:
            return {slot: peer for slot, peer in self.peers.items() if peer.states and peer.time > since}

    def want(self, slot: int, block: int) -> bool:
        """Notes that an entry is wanted. Returns whether it has to be asked for."""
        with self.changed:
            fetched = self.peers[slot].fetched
            fetched[block] = fetched.pop(block, None)
            if len(fetched) > _CACHED:
                del fetched[next(iter(fetched))]
            self.counts["fetches" if fetched[block] is None else "cached"] += 1
            return fetched[block] is None

    def keep(self, block: int, payload: Payload, held: np.ndarray) -> None:
        """Serves a new entry. One that was just evicted stays for a block, as a peer may be about to ask for it."""
        with self.changed:
            self.own = {n: kept for n, kept in self.own.items() if n in held or n in self._held} | {block: payload}
            self._held = held

    def wait_until(self, deadline: float, has: Callable[[int, PeerState], bool]) -> None:
        """Returns at `deadline`, or sooner if each peer that is present `has` sent what is wanted."""
        with self.changed:
            self.changed.wait_for(lambda: all(has(*row) for row in self.present().items()), deadline - time.monotonic())

    def wait_for_all(self, has: Callable[[int, PeerState], bool]) -> None:
        """For lockstep, which a peer's silence or refusal ends."""
        with self.changed:
            while late := [slot for slot, peer in self.peers.items() if not has(slot, peer)]:
                for slot in late:
                    if slot in self.remarks:
                        raise InputError(f"the peer in slot {slot} {self.remarks[slot]}")
                    if time.monotonic() - max(self.peers[slot].time, self._opened) > self._config.timeout:
                        raise InputError(
                            f"the peer in slot {slot} has been silent for {self._config.timeout:g} s; "
                            "check that it runs with the same session file, or raise timeout there"
                        )
                self.changed.wait(0.5)
