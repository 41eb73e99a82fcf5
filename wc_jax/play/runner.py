"""One player of a game in the browser: a peer on a thread of its own, controlled by a person or else by a bot."""

import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from wc_jax.api.actions import ActionEncoder
from wc_jax.client.client import Client
from wc_jax.client.mesh_driver import BlockInputs
from wc_jax.client.replay import Replay
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.net.peer import Peer, PeerOutput
from wc_jax.play import overlays
from wc_jax.play.controllers import Bot, KeyboardInput
from wc_jax.world import field
from wc_jax.world.table import in_play, video_states

_BOT_LAG = 0.4  # The fraction of a block that a bot waits, so that people's views are generated first.
_inspect = jax.jit(Client.inspect, static_argnums=0)


class PlayerRunner:
    """The loop of one seat.

    `start` has its client alone, and `device` holds the weights of `peer` and `autoencoder`.
    """

    def __init__(self, peer: Peer, autoencoder: Autoencoder, start: Replay, *, device: Any) -> None:
        self.peer = peer
        self.slot = peer.slot
        self.game = peer.client.spec.game
        self.device = device
        self.keyboard: KeyboardInput | None = None
        self.watched = False  # Whether any page shows it.
        self.relayed: list[int] = []  # Seats on other machines, whose views it fetches for spectators.
        self._clock = start.clock
        self._autoencoder = autoencoder
        self._first_latents = start.first_latents
        self._encoder = ActionEncoder(self.game, start)
        self._bot = Bot(self.game, self.slot)
        self._states = start.players.states[0]
        self._stamp: float | None = None
        self._decoder_states: dict[int, Any] = {}
        self._asked: dict[int, int] = {}
        # Whatever the game allows, a model has not learnt to look up or down if nobody in its rounds does.
        recorded_pitch, recorded_yaw = np.abs(start.players.turns(self.game)).max((0, 1, 2)).tolist()
        self._turn_limits = {
            "max_yaw": min(recorded_yaw, self.game.max_yaw_per_frame),
            "max_pitch": min(recorded_pitch, self.game.max_pitch_per_frame),
        }

    def warm_up(self) -> None:
        """Compiles all that a block needs."""
        with jax.default_device(self.device):
            self.peer.warm_up()
            _, self._decoder_states[self.slot] = self._autoencoder.decode(self._first_latents)
            self._decode(self.slot, self._first_latents[0].repeat(self._clock.block, 0), keep=False)
            _inspect(self.peer.client, self.peer.weights, self.peer.state)

    def _decode(self, slot: int, latents: np.ndarray, *, keep: bool = True) -> np.ndarray:
        """Decodes the next block of a slot's view. Without `keep`, the block does not count as part of that view."""
        before = self._decoder_states.get(slot, self._decoder_states[self.slot])
        video, after = self._autoencoder.decode(latents[None].astype(np.float32), before)
        self._decoder_states[slot] = after if keep else before
        return np.asarray(video[0])

    def _live_inputs(self, stop: threading.Event) -> Iterator[BlockInputs]:
        frames = self._clock.block_frames
        while not stop.is_set():
            keyboard = self.keyboard
            plan, self._stamp = keyboard.take(frames) if keyboard else (self._bot.act(self._states, frames), None)
            self.peer.lag = 0.0 if keyboard else _BOT_LAG
            yield self._encoder([plan.actions(self.game, frames, **self._turn_limits)])

    def _peer_rows(self, number: int) -> list[dict]:
        """Returns how each other peer is doing in block `number`, for the page's table."""
        inbox = self.peer.inbox
        present = inbox.present()
        rows = []
        for slot, peer in inbox.peers.items():
            state = "refused" if slot in inbox.refusals else "away"
            if slot in present:
                state = "in time" if max(list(peer.states)) >= number else "late"
            ping = round(1e3 * peer.round_trip) if slot in present and math.isfinite(peer.round_trip) else None
            rows.append({"slot": slot, "state": state, "ping": ping})
        return rows

    def _message(self, output: PeerOutput) -> dict[str, Any]:
        """Returns a block as the page takes it."""
        states = video_states(self.game, output.players)
        drawn, depth = jax.device_get(_inspect(self.peer.client, self.peer.weights, self.peer.state))
        memory = None
        if output.memory is not None:
            memory = overlays.strip(self._decode(self.slot, output.memory, keep=False)[-1:])
        on_map = np.dstack([states.position[..., :2], states.yaw, in_play(self.game, states, self.slot)])
        return {
            "slot": self.slot,
            "number": output.number,
            "view": overlays.strip(self._decode(self.slot, output.latents)),
            "field": overlays.field_strip(drawn[..., field.CHANNELS.index("coverage")]),
            "depth": overlays.depth_strip(self.game, depth),
            "memory": memory,
            "retrieved": output.retrieved,
            "players": on_map.astype(float).round(1).tolist(),
            "peers": self._peer_rows(output.number),
            "stamp": self._stamp,
        }

    def _relay(self) -> Iterator[dict[str, Any]]:
        """Yields the views of other machines that were asked for a block ago, and asks for their next ones."""
        for slot, peer in self.peer.inbox.present().items():
            if payload := peer.fetched.get(self._asked.pop(slot, -1)):
                yield {"slot": slot, "view": overlays.strip(self._decode(slot, payload["latents"]))}
            if slot in self.relayed and peer.held is not None:
                self._asked[slot] = peer.last_update
                self.peer.fetch(slot, peer.last_update)

    def run(self, stop: threading.Event, show: Callable[[dict[str, Any]], None]) -> None:
        """Plays until `stop` is set, and calls `show` with each block that a page is watching."""
        with jax.default_device(self.device):
            for output in self.peer.play(self._live_inputs(stop)):
                self._states = output.players.states[-1]
                if self.watched:
                    show(self._message(output))
                for message in self._relay():
                    show(message)
