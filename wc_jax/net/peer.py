"""One client on a network. It runs the same `Client` as a mesh session, and its caller has the loop:

turn = peer.wait()
block = peer.open(turn, inputs)
block.draft()  # And again with other inputs, as often as there is time for.
block.commit()
"""

import dataclasses
import functools
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from wc_jax.client.client import Client, Draft, Weights
from wc_jax.client.fighting import Heard
from wc_jax.client.mesh_driver import prefill_layout
from wc_jax.client.opening import client_at
from wc_jax.client.replay import Replay
from wc_jax.client.world import BlockInputs
from wc_jax.models import serving
from wc_jax.net import dead_reckoning, messages, programs
from wc_jax.net.exchange import Exchange, Source
from wc_jax.net.messages import Kind
from wc_jax.net.session_config import Keys, Member, SessionConfig
from wc_jax.parallel.mesh import peer_mesh
from wc_jax.world.bank import NOTHING
from wc_jax.world.floor import Floor
from wc_jax.world.frames import take
from wc_jax.world.table import PlayerTable


class Turn(NamedTuple):
    """A block's place on the session's clock."""

    number: int
    began: float = -math.inf  # In `time.monotonic`'s seconds. Lockstep has no times.


class PeerOutput(NamedTuple):
    """One generated block, on the host."""

    number: int  # On the session's clock.
    latents: np.ndarray  # [K, H, W, C]
    players: PlayerTable  # [K, P, ...], as this client drew them
    retrieved: tuple[int, int]  # The owner's slot and the block's number of the memory's first frame, or NOTHING.
    memory: np.ndarray | None  # Its latents.
    restarts: int  # How many of its blocks so far were not finite.
    draft: Draft  # The same block on the devices.
    heard: Heard | None  # All players' tallies as it began, if they fight.


def _with_rows(table: PlayerTable, players: dict[int, PlayerTable]) -> PlayerTable:
    """Returns a copy of `table` with the rows of some `players`, by slot."""
    table = jax.tree.map(np.array, table)
    for slot, states in players.items():
        for rows, row in zip(jax.tree.leaves(table), jax.tree.leaves(states), strict=True):
            rows[:, slot] = row
    return table


class Peer:
    """One client of a networked session.

    Attributes:
        exchange: Its side of the protocol. Its `links` must be open while the peer plays.
        state: Its client's state, without the scene state.
        scene: That scene state, if it has one.
        prefill: Its last prefill, if it carries that.
        last: The number of the last block that it has committed.
        committed: How many it has committed.
    """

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
        self.mesh = mesh or peer_mesh(0)
        self.weights = jax.device_put(weights, serving.shardings(weights, self.mesh))
        self.owners = sorted({*config.slots, *owners})
        self.exchange = Exchange(config, client, self.slot, keys=keys, latent_space=latent_space)
        self.last = NOTHING
        self.committed = 0
        self._start = start
        self._latent_space = latent_space

        first = take((start.infos, start.first_latents, start.at(slice(1)).inputs), 0)
        table = take(start.players, slice(1))
        started = programs.start(client, self.weights, *first, table, owners=len(self.owners), seed=config.seed)
        self.state, self.scene = jax.device_put(started[:2], NamedSharding(self.mesh, P()))
        layout = jax.tree.map(functools.partial(NamedSharding, self.mesh), prefill_layout())
        self.prefill = started[2] and jax.device_put(started[2], layout)
        walls = self.state.loop and self.state.loop.walls
        self.floor = jax.tree.map(jnp.copy, walls) if isinstance(walls, Floor) else None

    def warm_up(self) -> tuple[float, PeerOutput]:
        """Compiles all that a block needs, by having a twin play alone. Returns a block's seconds, and its output."""
        alone = dataclasses.replace(self.config, peers=(Member(self.slot),))
        options: dict = {"keys": None, "latent_space": self._latent_space, "mesh": self.mesh, "owners": self.owners}
        twin = Peer(alone, self.client, self.weights, self._start, **options)
        inputs = next(self._start.by_block())
        seconds = []
        for number in range(4):
            began = time.perf_counter()
            output = twin.open(Turn(number), inputs).commit()
            twin.committed = max(twin.committed, self.client.spec.sampling.opening_blocks)
            seconds.append(time.perf_counter() - began)
        if not self.exchange.lockstep:
            own = messages.player_table(messages.player_payload(take(output.players, np.s_[:, self.slot])))
            dead_reckoning.extrapolate_peer(self.client.spec.game, own, self.floor, holding=True)
        return min(seconds[1:]), output

    def wait(self) -> Turn:
        """Sleeps until the next block is due, and returns its turn. A peer that is too slow skips some."""
        return Turn(self.last + 1) if self.exchange.lockstep else Turn(*self.exchange.inbox.next_block(self.last))

    def open(self, turn: Turn, inputs: BlockInputs, *, lag: float = 0.0) -> "OpenBlock":
        """Publishes the player's plan for a block, hears the other peers, and prefills the KV cache.

        It leaves the processor to others for the first `lag` of the block, a fraction.
        """
        return OpenBlock(self, turn, inputs, lag)


class OpenBlock:
    """A block that can still be denoised again with other controls, from the same KV cache and noise."""

    def __init__(self, peer: Peer, turn: Turn, inputs: BlockInputs, lag: float) -> None:
        self._peer = peer
        self._number = turn.number
        self._draft: Draft | None = None
        client = client_at(peer.client, peer.committed)
        exchange = peer.exchange
        self._run = programs.of(client, peer.mesh)
        for updates in exchange.bank_updates(peer.owners, turn.number) if peer.scene else ():
            peer.scene = programs.receive(peer.client, peer.state, peer.scene, np.array(peer.owners), updates)
        heard = exchange.tallies(turn.number) if client.fights else None
        self._reviewed = self._run.review(peer.state, turn.number, heard)
        own = self._plan(inputs)
        earlier = peer.prefill if client.carries else None
        is_due = not earlier or client.prefill_is_due(self._planned._replace(prefill=earlier))
        choose = functools.partial(self._chosen, own) if client.retrieves and is_due else None
        self._fetched = exchange.wait_for_peers(turn.number, turn.began, choose)
        time.sleep(max(turn.began + lag * client.spec.clock.block_seconds - time.monotonic(), 0))

        self._table = _with_rows(inputs.bystanders, exchange.states(turn.number, own, peer.floor) | {peer.slot: own})
        if not exchange.lockstep:
            before = peer.state.context.latest.players
            glides = turn.number == peer.last + 1
            table = dead_reckoning.joined_up(
                client.spec.game, self._table, before, peer.slot, peer.floor, glides=glides
            )
            self._table = jax.device_get(table)
        self._memory = None
        if client.retrieves:
            payload = self._fetched.payload or exchange.codec.blank(Kind.BLOCK)
            self._memory = messages.memory_from_payload(payload, self._inputs.controls), bool(self._fetched.payload)
        weights, *arguments = self._arguments()
        self._prefill = jax.block_until_ready(self._run.prefill(weights, earlier, *arguments))
        peer.prefill = self._prefill if earlier else peer.prefill

    def _plan(self, inputs: BlockInputs) -> PlayerTable:
        """Takes `inputs` as the block's, and publishes and returns the player's rows of the table that follow."""
        self._inputs = take(inputs.inputs, 0)
        self._planned, own = self._run.plan(self._reviewed, take(inputs.own, 0))
        own = jax.device_get(own)
        self._peer.exchange.publish(self._number, own)
        return own

    def _chosen(self, own: PlayerTable, lead: float, at_hand: bool) -> list[Source]:
        peer = self._peer
        assert peer.scene is not None
        usable = np.array(peer.scene.bank.entries.block)
        if at_hand:
            for slot, blocks in zip(peer.owners, usable, strict=True):
                blocks[[not peer.exchange.inbox.at_hand(slot, block) for block in blocks]] = NOTHING
        choice = jax.device_get(self._run.retrieve(self._planned, peer.scene, own, lead, usable))
        rows = np.transpose(choice).tolist()
        return [Source(peer.owners[row], block, frame) for row, block, frame in rows if row != NOTHING]

    def _arguments(self) -> tuple:
        return self._peer.weights, self._planned, self._inputs, self._table, self._memory

    def _output(self, latents: np.ndarray, restarts: np.ndarray, draft: Draft) -> PeerOutput:
        owner, block, payload = self._fetched
        memory = payload["latents"] if payload else None
        heard = jax.device_get(self._planned.fight and self._planned.fight.heard)
        return PeerOutput(self._number, latents, self._table, (owner, block), memory, int(restarts), draft, heard)

    def draft(self, inputs: BlockInputs | None = None) -> PeerOutput:
        """Generates a version of the block, with new `inputs` if any are given."""
        if inputs:
            self._table = _with_rows(self._table, {self._peer.slot: self._plan(inputs)})
        draft = self._draft = self._run.draft(*self._arguments(), self._prefill)
        latents, restarts = jax.device_get((draft.context.latest.latents, draft.context.restarts))
        if not np.isfinite(latents).all():  # The video stands still, as it will once the block is committed.
            latents = np.broadcast_to(self._peer.state.context.latest.latents[-1], latents.shape)
        return self._output(latents, restarts, draft)

    def commit(self) -> PeerOutput:
        """Makes the last version part of the past and shares it. If there is none yet, it generates one."""
        peer = self._peer
        draft = self._draft or self._run.draft(*self._arguments(), self._prefill)
        peer.state, peer.scene, results = self._run.commit(peer.weights, self._planned, peer.scene, draft)
        peer.last = self._number
        peer.committed += 1
        latents, restarts, update, stored = jax.device_get(results)
        if peer.state.fight:
            peer.exchange.publish_tally(jax.device_get(peer.state.fight.own))
        if update:
            peer.exchange.share(self._number, update, stored)
        return self._output(latents, restarts, draft)
