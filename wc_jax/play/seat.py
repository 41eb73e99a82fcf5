"""A seat: one peer on a thread of its own, controlled by whoever sits there, and else by a script."""

import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from wc_jax.client.replay import Replay, video_states
from wc_jax.client.session import Feed
from wc_jax.game import BLOCK
from wc_jax.models.autoencoder import Autoencoder
from wc_jax.net.guesses import in_play
from wc_jax.net.peer import Made, Peer
from wc_jax.play import pictures
from wc_jax.play.pilots import Cockpit, Hands, Script

_SCRIPT_LAG = 0.4  # Of a block. People's views are generated first.


class Seat:
    def __init__(self, peer: Peer, autoencoder: Autoencoder, source: Replay, device: Any) -> None:
        self.device = device  # Which holds the weights of `peer` and `autoencoder`.
        self.peer, self.slot, self.game = peer, peer.slot, peer.program.spec.game
        self.hands: Hands | None = None
        self.watched = False  # Whether any page shows it.
        self.relayed: list[int] = []  # Seats on other machines, whose views it fetches for spectators.
        self._autoencoder, self._source = autoencoder, source
        self._cockpit, self._script = Cockpit(self.game, source), Script(self.game, self.slot)
        self._states = np.asarray(source.players.states[0])
        self._stamp: float | None = None
        self._decoders: dict[int, Any] = {}
        self._asked: dict[int, int] = {}

    def warm_up(self) -> None:
        with jax.default_device(self.device):
            self.peer.warm_up()
            self._decoders[self.slot] = self._autoencoder.decode(self._source.first_latents)[1]
            self._decode(self.slot, self._source.first_latents[0].repeat(BLOCK, 0), keep=False)
            pictures.insides(self.peer.program.spec, self.peer.weights, self.peer.state)

    def _decode(self, slot: int, latents: np.ndarray, keep: bool = True) -> np.ndarray:
        before = self._decoders.get(slot, self._decoders[self.slot])
        video, after = self._autoencoder.decode(latents[None].astype(np.float32), before)
        self._decoders[slot] = after if keep else before
        return np.asarray(video[0])

    def _feeds(self, stop: threading.Event) -> Iterator[Feed]:
        while not stop.is_set():
            hands = self.hands
            intent, self._stamp = hands.take() if hands else (self._script.act(self._states), None)
            self.peer.lag = 0.0 if hands else _SCRIPT_LAG
            yield self._cockpit.feed(intent)

    def _peers(self, number: int) -> list[dict]:
        present, rows = self.peer.mail.present(), []
        for slot, heard in self.peer.mail.peers.items():
            state = "refused" if slot in self.peer.mail.remarks else "away"
            if slot in present:
                state = "in time" if max(list(heard.columns)) >= number else "late"
            ping = round(1e3 * heard.round_trip) if slot in present and math.isfinite(heard.round_trip) else None
            rows.append({"slot": slot, "state": state, "ping": ping})
        return rows

    def _shown(self, made: Made) -> dict[str, Any]:
        spec, states = self.peer.program.spec, video_states(self.game, made.players)
        coverage, depth = jax.device_get(pictures.insides(spec, self.peer.weights, self.peer.state))
        memory = None if made.memory is None else pictures.strip(self._decode(self.slot, made.memory, keep=False)[-1:])
        here = in_play(self.game, states, self.slot)
        return {
            "slot": self.slot,
            "number": made.number,
            "view": pictures.strip(self._decode(self.slot, made.latents)),
            "field": pictures.field_strip(coverage),
            "depth": pictures.depth_strip(self.game, depth),
            "memory": memory,
            "retrieved": made.retrieved,
            "players": np.dstack([states[..., [0, 1, 3]].astype(float).round(1), here]).tolist(),
            "peers": self._peers(made.number),
            "stamp": self._stamp,
        }

    def _relay(self) -> Iterator[dict[str, Any]]:
        """What was asked for a block ago has come by now."""
        for slot, heard in self.peer.mail.present().items():
            if body := heard.fetched.get(self._asked.pop(slot, -1)):
                yield {"slot": slot, "view": pictures.strip(self._decode(slot, body["latents"]))}
            if slot in self.relayed and heard.held is not None:
                self._asked[slot] = heard.noticed
                self.peer.fetch(slot, heard.noticed)

    def run(self, stop: threading.Event, show: Callable[[dict[str, Any]], None]) -> None:
        with jax.default_device(self.device):
            for made in self.peer.play(self._feeds(stop)):
                self._states = made.players.states[-1]
                if self.watched:
                    show(self._shown(made))
                for picture in self._relay():
                    show(picture)
