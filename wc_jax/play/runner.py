"""One player of a game in the browser: a peer on a thread of its own, controlled by a person or else by a bot."""

import functools
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from wc_jax.api.actions import ActionEncoder
from wc_jax.client.client import Client, ClientState, Draft, Weights
from wc_jax.client.replay import Replay
from wc_jax.client.world import BlockInputs
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.net.peer import OpenBlock, Peer, PeerOutput, Turn
from wc_jax.play import overlays, status
from wc_jax.play.bot import Bot
from wc_jax.play.hands import Hands
from wc_jax.system.files import Record
from wc_jax.world import field
from wc_jax.world.table import in_play, video_states

Show = Callable[[Record, float], None]
"""Takes a video frame as the page does, and the time at which it is due. A later version replaces an earlier one."""

_BOT_LAG = 0.4  # The fraction of a block that a bot waits, so that people's views are generated first.
_CATCHING_UP = 0.92  # After a late block, each starts this fraction of a block after the last, until the delay is gone.


@functools.partial(jax.jit, static_argnums=0)
def _field_and_depth(client: Client, weights: Weights, draft: Draft) -> tuple[jax.Array, jax.Array]:
    assert client.state_spec is not None
    drawn, _ = client.inspect(weights, ClientState(draft.context))
    depth = client.state_spec.depth(weights.state, draft.context.latest.latents)
    return None if drawn is None else drawn[..., field.CHANNELS.index("coverage")], depth  # type: ignore[return-value]


class Version(NamedTuple):
    """The inputs of one version of a block, and how it came about."""

    inputs: BlockInputs | None  # None if they are those with which the block was opened.
    stamp: float | None = None  # The page's time of the newest input that it has.
    replaced: int | None = None  # Its first video frame, if it is a refresh of one that is on screen.
    began: float = 0.0  # When that refresh began.


class PlayerRunner:
    """The loop of one seat.

    Attributes:
        hands: The input of the person in it, if there is one.
        wanted: What the pages show of it, out of "map", "view", "field", "depth" and "memory".
        relayed: Seats on other machines, whose views it fetches for spectators.
    """

    def __init__(
        self, peer: Peer, autoencoder: Autoencoder, start: Replay, *, turn_limits: np.ndarray, yaw_gain: float
    ) -> None:
        """Prepares the seat of `peer`. `start` has its client alone, which may turn by `turn_limits` in a frame."""
        self.peer = peer
        self.slot = peer.slot
        self.game = peer.client.spec.game
        self.hands: Hands | None = None
        self.wanted: set[str] = set()
        self.relayed: list[int] = []
        self._clock = start.clock
        self._autoencoder = autoencoder
        self._first_latents = start.first_latents
        self._limits = turn_limits
        self._encoder = ActionEncoder(self.game, start, yaw_gain=yaw_gain)
        self._bot = Bot(self.game, self.slot, start.teams, peer.floor)
        self._states = start.players.states[0]
        # For each view, before each latent frame of its block and after all.
        self._decoder_states: dict[int, list] = {}
        self._asked: dict[int, int] = {}
        self._shown_from = -math.inf  # When the open block's first frame is due.
        self._refresh_seconds = 0.0  # From the start of a refresh to its first frame, lately.

    def new_hands(self) -> Hands:
        """Gives the seat to a person, and returns that person's input."""
        self.hands = Hands(self._clock.block_frames, self._clock.fps, tuple(self._limits))
        return self.hands

    def warm_up(self) -> float:
        """Compiles all that a block needs, and returns the seconds that one then takes."""
        seconds, output = self.peer.warm_up()
        self._bot.act(self._states, self._clock.block_frames)
        jax.block_until_ready(_field_and_depth(self.peer.client, self.peer.weights, output.draft))
        self._decoder_states[self.slot] = [self._autoencoder.decode(self._first_latents)[1]]
        self._autoencoder.decode(self._first_latents, self._decoder_states[self.slot][0])
        began = time.perf_counter()
        list(self._decoded(self.slot, output.latents))
        self._refresh_seconds = seconds / 2
        return seconds + time.perf_counter() - began

    def _decoded(self, slot: int, latents: np.ndarray, replaced: int | None = None) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the index and the pixels of each video frame of a view's next block, or from frame `replaced` on."""
        stride = self._clock.video_per_latent
        states = self._decoder_states.get(slot, self._decoder_states[self.slot])
        states = self._decoder_states[slot] = states[-1:] if replaced is None else states[: 1 + replaced // stride]
        for index in range(len(states) - 1, len(latents)):
            video, state = self._autoencoder.decode(latents[None, index, None].astype(np.float32), states[-1])
            states.append(state)
            yield from (row for row in enumerate(np.asarray(video[0]), index * stride) if row[0] >= (replaced or 0))

    def _due(self, frame: int) -> float:
        return self._shown_from + frame / self._clock.fps

    def _next_due(self) -> float:
        return max(self._due(self._clock.block_frames), time.monotonic())

    def _open(self, turn: Turn, hands: Hands | None) -> tuple[OpenBlock, Version]:
        """Opens a block with the input of `hands` or else of the bot, and returns it with its first version."""
        if hands is None:
            frames = self._clock.block_frames
            plan = self._bot.act(self._states, frames)
            actions = plan.actions(self.game, frames, max_pitch=self._limits[0], max_yaw=self._limits[1])
            return self.peer.open(turn, self._encoder([actions]), lag=_BOT_LAG), Version(None)
        actions, stamp = hands.next_block(self._next_due())
        block = self.peer.open(turn, self._encoder([actions]))
        if revision := hands.revision(0, self._next_due()):  # It was pressed during the prefill.
            return block, Version(self._encoder([revision[0]]), stamp or revision[1])
        return block, Version(None, stamp)

    def _refresh(self, hands: Hands | None, deadline: float) -> Version | None:
        """Waits for new input, for as long as a refresh would end before the next block is due."""
        while hands and hands is self.hands:
            if not hands.changed.wait(deadline - self._refresh_seconds - time.monotonic()):
                break
            now = time.monotonic()
            first = max(math.floor((now + self._refresh_seconds - self._shown_from) * self._clock.fps), 0)
            if first >= self._clock.block_frames or now + self._refresh_seconds > deadline:
                break
            hands.changed.clear()
            if revision := hands.revision(first, self._due(first)):
                actions, stamp = revision
                return Version(self._encoder([actions]), stamp, replaced=first, began=now)
        self._refresh_seconds *= 0.99  # So that one slow refresh does not rule out all later ones.
        return None

    def _overlays(self, output: PeerOutput, wanted: set[str]) -> list[Record]:
        """Returns the `wanted` overlays of each video frame."""
        frames: list[Record] = [{} for _ in range(self._clock.block_frames)]
        if wanted & {"field", "depth"}:
            coverage, depth = jax.device_get(_field_and_depth(self.peer.client, self.peer.weights, output.draft))
            for index, (frame, own_depth) in enumerate(zip(frames, np.concatenate(depth), strict=True)):
                if "depth" in wanted:
                    frame["depth"] = overlays.depth_picture(self.game, own_depth)
                if "field" in wanted and coverage is not None:
                    frame["field"] = overlays.field_picture(coverage[index // self._clock.video_per_latent])
        if "memory" in wanted:
            frames[0]["retrieved"] = output.retrieved
            if output.memory is not None:
                last = output.memory[None, -1:].astype(np.float32)
                frames[0]["memory"] = overlays.picture(np.asarray(self._autoencoder.decode(last)[0][0, -1]))
        return frames

    def _show(self, output: PeerOutput, version: Version, hands: Hands | None, show: Show) -> None:
        """Hands over the frames of a new block, or those that a refresh replaces, each as soon as it is decoded."""
        _, stamp, replaced, began = version
        wanted = self.wanted if replaced is None else self.wanted - {"memory"}
        count = self._clock.block_frames
        states = video_states(self.game, output.players)
        on_map = np.dstack([states.position[..., :2], states.yaw, in_play(self.game, states, self.slot)])
        frames = self._overlays(output, wanted)
        first = replaced or 0
        frames[first] |= {"stamp": stamp, "peers": status.of_peers(self.peer.exchange.inbox, output.number)}
        if output.heard:
            frames[first]["fight"] = status.of_fight(self.peer.client.spec, output.heard, self.slot)
            for frame, victim in zip(frames, np.asarray(output.draft.victims).tolist(), strict=True):
                frame["hit"] = victim
        blank = ((index, None) for index in range(first, count))
        for index, pixels in self._decoded(self.slot, output.latents, replaced) if "view" in wanted else blank:
            now = time.monotonic()
            if replaced is None and index == 0:
                self._shown_from = max(now, self._shown_from + _CATCHING_UP * self._clock.block_seconds)
            elif index == first:
                self._refresh_seconds += (now - began - self._refresh_seconds) / 4
            frame = frames[index] | {"slot": self.slot, "number": output.number * count + index}
            frame["players"] = on_map[index].astype(float).round(1).tolist()
            if pixels is not None:
                frame["view"] = overlays.picture(pixels)
            if hands:
                pitch = float(states.pitch[index, self.slot])
                frame |= {"hands": hands.name, "turned": hands.totals[index].tolist(), "pitch": pitch}
            show(frame, self._due(index))

    def _relay(self, show: Show) -> None:
        """Shows the views of other machines that were asked for a block ago, and asks for their next ones."""
        for slot, peer in self.peer.exchange.inbox.present().items():
            number = self._asked.pop(slot, -1)
            if payload := peer.fetched.get(number):
                for index, pixels in self._decoded(slot, payload["latents"]):
                    frame = {"slot": slot, "number": number * self._clock.block_frames + index}
                    show(frame | {"view": overlays.picture(pixels)}, self._due(index))
            if slot in self.relayed and peer.held is not None and peer.held.max() >= 0:
                self._asked[slot] = int(peer.held.max())
                self.peer.exchange.fetch(slot, self._asked[slot])

    def run(self, stop: threading.Event, show: Show) -> None:
        """Plays until `stop` is set, and has each frame shown that a page wants."""
        while not stop.is_set():
            turn = self.peer.wait()
            hands = self.hands
            version: Version | None
            block, version = self._open(turn, hands)
            while version:
                output = block.draft(version.inputs)
                self._states = output.players.states[-1]
                if self.wanted:
                    self._show(output, version, hands, show)
                if version.replaced is None:
                    self._relay(show)
                version = self._refresh(hands, turn.began + self._clock.block_seconds)
            block.commit()
