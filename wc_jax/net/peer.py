"""One client on a network. It runs the same program as a mesh session, and carries the messages over `Links`."""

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
from wc_jax.client.block import Inputs
from wc_jax.client.program import Program, State, Weights
from wc_jax.client.replay import Replay
from wc_jax.client.session import Feed
from wc_jax.net import guesses, messages
from wc_jax.net.links import Links
from wc_jax.net.mail import SILENT_BLOCKS, Heard, Mail
from wc_jax.net.messages import Body, Kind, Wire
from wc_jax.net.roster import Keys, Roster
from wc_jax.world.bank import NOTHING, Entry
from wc_jax.world.frames import take
from wc_jax.world.table import PlayerTable


class Made(NamedTuple):
    """One block, on the host."""

    number: int  # On the session's clock.
    latents: np.ndarray  # [4, H, W, C]
    players: PlayerTable  # [4, P, ...], as this client drew them
    retrieved: tuple[int, int]  # The slot of the memory's owner and its block number, or NOTHING.
    memory: np.ndarray | None  # Its latents.
    restarts: int  # So far.


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _announce(
    program: Program, opening: bool, state: State, own: PlayerTable, number: int
) -> tuple[State, PlayerTable]:
    client = state.client.replace(blocks=jnp.full_like(state.client.blocks, number))
    return program.announce(opening, state._replace(client=client), own)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=4)
def _generate(
    program: Program,
    opening: bool,
    exact: bool,
    weights: Weights,
    state: State,
    inputs: Inputs,
    table: PlayerTable,
    memory: Any,
) -> tuple[State, tuple]:
    if not exact and (before := state.client.latest.players.history):
        table = guesses.realigned(table, before, state.client.seat.slot)
    state, notice = program.generate(weights, opening, state, inputs, table, memory)
    return state, (state.client.latest.latents, state.client.restarts, notice, scene.packed(state.client))


_start = jax.jit(Program.start, static_argnums=(0, 2))
_request = jax.jit(Program.request, static_argnums=0)
_receive = jax.jit(Program.receive, static_argnums=0, donate_argnums=1)


class Peer:
    """`source` has this one client. Its frame 0 is the round's for everyone, also for a peer that joins late."""

    def __init__(
        self, roster: Roster, keys: Keys | None, program: Program, weights: Weights, autoencoder: str, source: Replay
    ) -> None:
        self.roster, self.program, self.slot = roster, program, int(source.seats.slot[0])
        self.weights, self._source, self._lockstep = jax.device_put(weights), source, roster.mode == "lockstep"
        self.wire = Wire(program, autoencoder, (roster.mode, roster.round, roster.slots))
        self.mail = Mail(roster, self.slot, self.wire)
        self.links = Links(roster, self.slot, keys, self.wire, self.mail)
        self.lag = 0.0  # The share of each block for which it leaves the processor to others before generating.
        self.state, self._notice = self._started(), Heard()  # The latter holds its own, as if heard.

    def _started(self) -> State:
        source, first = self._source, slice(1)
        seat, latent, inputs = take((source.seats, source.first_latents, source.feed(first).inputs), 0)
        owners, table = len(self.roster.peers), take(source.players, first)
        return _start(self.program, self.weights, owners, self.roster.seed, seat, latent, inputs, table)

    def warm_up(self) -> None:
        """Compiles all that a block needs, by playing alone."""
        state, feed = self._started(), next(self._source.feeds())
        for opening in {self.program.is_opening(0), False}:
            state, own = _announce(self.program, opening, state, take(feed.own, 0), 0)
            if state.scene and not opening:
                _request(self.program, state, own)
            state, _ = self._generated(state, opening, feed, take(self._source.players, slice(1, 5)), None)
        if state.scene:
            state = self._received(state, {})
        if not self._lockstep:
            guesses.carried_on(self.program.spec.game, take(feed.own, 0), True)
        jax.block_until_ready(state)

    def _generated(self, state: State, opening: bool, feed: Feed, table: PlayerTable, fetched: Body | None) -> tuple:
        inputs, memory = take(feed.inputs, 0), None
        if state.scene and not opening:
            memory = messages.to_block(fetched or self.wire.blank(Kind.BLOCK), inputs.controls), fetched is not None
        return _generate(self.program, opening, self._lockstep, self.weights, state, inputs, table, memory)

    def _received(self, state: State, peers: dict[int, Heard], before: float = math.inf) -> State:
        """Takes in the notices of blocks `before` a number. The entries of those who are not among `peers` go."""
        blank = self.wire.blank(Kind.NOTICE)
        blank |= {"entry": blank["entry"] + NOTHING, "held": blank["held"] + NOTHING}
        rows = [peers.get(slot, Heard()) for slot in self.roster.slots]
        with self.mail.changed:
            queues = [[peer.notices.pop(n) for n in sorted(peer.notices) if n < before] for peer in rows]
            held = np.stack([blank["held"] if peer.held is None else peer.held for peer in rows])
        for bodies in list(itertools.zip_longest(*queues, fillvalue=blank)) or [(blank,) * len(rows)]:
            block, cameras, depth = (
                np.stack([body[name] for body in bodies]) for name in ("entry", "cameras", "depth")
            )
            notices = scene.Notice(Entry(block, cameras, depth.astype(np.float32)), held)
            state = _receive(self.program, state, np.array(self.roster.slots), notices)
        return state

    def _column(self, peer: Heard | None, number: int, like: PlayerTable) -> PlayerTable:
        """A peer's column for a block: as it sent it, carried on from an earlier one, or else out of sight."""
        game = self.program.spec.game
        with self.mail.changed:
            sent = dict(peer.columns) if peer else {}
        last = max((n for n in sent if n <= number), default=min(sent, default=-math.inf))
        if number - last > SILENT_BLOCKS:
            return guesses.absent(game, like)
        column = messages.to_column(sent[int(last)])
        self.mail.counts["guessed_columns"] += last < number
        for gap in range(number - int(last)):
            column = guesses.carried_on(game, column, gap == 0)
        return column

    def fetch(self, slot: int, block: int) -> None:
        """Asks for an entry, unless it is at hand. It will be in `mail`."""
        if self.mail.want(slot, block):
            self.links.send(slot, Kind.FETCH, block, {})

    def _exchange(self, number: int, opening: bool, own: PlayerTable, deadline: float) -> tuple[int, int, Body | None]:
        """Publishes the client's column and asks for a memory. Returns its owner, its block number and what came."""
        self.links.broadcast(Kind.COLUMN, number, messages.of_column(own))
        owner = block = NOTHING
        if self.state.scene and not opening:
            row, block = map(int, _request(self.program, self.state, own)[:2])
            owner = self.roster.slots[row] if row != NOTHING else NOTHING
        if owner in self.mail.peers:
            self.fetch(owner, block)

        def has(slot: int, peer: Heard) -> bool:
            answered = slot != owner or peer.gone == block or peer.fetched.get(block) is not None
            return answered and max(peer.columns, default=NOTHING) >= number

        if self._lockstep:
            self.mail.wait_for_all(has)
        else:
            self.mail.wait_until(deadline, has)
        found = (self.mail.peers[owner].fetched if owner in self.mail.peers else self.mail.own).get(block)
        self.mail.counts["missed_fetches"] += owner != NOTHING and found is None
        return (owner, block, found) if found else (NOTHING, NOTHING, None)

    def _publish(self, number: int, notice: scene.Notice, block: Any) -> None:
        body = {
            "entry": notice.entry.block,
            "cameras": notice.entry.cameras,
            "depth": notice.entry.depth,
            "held": notice.held,
        }
        self.mail.keep(number, messages.of_block(block), notice.held)
        self.links.broadcast(Kind.NOTICE, number, body)
        self._notice = Heard(notices={number: body}, held=notice.held)
        if self._lockstep:  # After the last block too, so that nobody leaves while another may still fetch.
            self.mail.wait_for_all(lambda _, peer: peer.noticed >= number)

    def _peers(self) -> dict[int, Heard]:
        return self.mail.peers if self._lockstep else self.mail.present()

    def _table(self, number: int, own: PlayerTable, bystanders: PlayerTable) -> PlayerTable:
        table, peers = jax.tree.map(np.array, bystanders), self._peers()
        for slot in self.roster.slots:
            column = own if slot == self.slot else self._column(peers.get(slot), number, own)
            for rows, row in zip(jax.tree.leaves(table), jax.tree.leaves(column), strict=True):
                rows[:, slot] = row
        return table

    def play(self, feeds: Iterator[Feed]) -> Iterator[Made]:
        """Yields a block for each of `feeds`, which is asked as the block begins. The links must be open."""
        number, seconds = NOTHING, self.program.spec.game.block_seconds
        for count in itertools.count():
            number, began = (count, 0.0) if self._lockstep else self.mail.next_block(number)
            if (feed := next(feeds, None)) is None:
                return
            opening = self.program.is_opening(count)
            if self.state.scene:
                self.state = self._received(self.state, self._peers() | {self.slot: self._notice}, number)
            self.state, own = _announce(self.program, opening, self.state, take(feed.own, 0), number)
            own = jax.device_get(own)
            owner, block, fetched = self._exchange(number, opening, own, began + self.roster.patience * seconds)
            time.sleep(max(began + self.lag * seconds - time.monotonic(), 0))

            table = self._table(number, own, feed.bystanders)
            self.state, results = self._generated(self.state, opening, feed, table, fetched)
            latents, restarts, notice, packed = jax.device_get(results)
            if notice:
                self._publish(number, notice, packed)
            yield Made(number, latents, table, (owner, block), fetched["latents"] if fetched else None, int(restarts))

    def traffic(self, seconds: float) -> dict[str, Any]:
        """What it has received in a session of `seconds`."""
        rates = {kind: 8e-6 * size / seconds for kind, size in dict(self.links.received).items()}
        fetched = rates.pop(Kind.BLOCK, 0.0)
        totals = {"pushed_mbps": round(sum(rates.values()), 4), "fetched_mbps": round(fetched, 4)}
        return totals | self.mail.counts | {"dropped": dict(self.links.dropped)}
