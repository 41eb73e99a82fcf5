"""A control source that replays a recorded round, and the video that a session makes of it."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from wc_jax.client.block import Inputs
from wc_jax.client.session import Feed, Session
from wc_jax.game import BLOCK, VIDEO_PER_LATENT, Game
from wc_jax.geometry import wrap_degrees
from wc_jax.models.autoencoder import Autoencoder
from wc_jax.world.frames import Seat, take
from wc_jax.world.table import PlayerTable


@dataclasses.dataclass(frozen=True)
class Replay:
    """F latent frames of a round for N clients, on the host."""

    seats: Seat  # [N, ...]
    first_frames: np.ndarray  # [N, 1, height, width, 3]: all that clients are given of the video
    inputs: Inputs  # [N, F, ...]
    players: PlayerTable  # [F, P, ...]

    @property
    def blocks(self) -> int:
        return len(self.players.weapons) // BLOCK

    def feed(self, frames: slice) -> Feed:
        table, slots = take(self.players, frames), np.asarray(self.seats.slot)
        own = jax.tree.map(lambda x: x[:, slots].swapaxes(0, 1), table)
        bystanders = jax.tree.map(np.copy, table)
        for column in jax.tree.leaves(bystanders):
            column[:, slots] = 0
        return Feed(take(self.inputs, np.s_[:, frames]), own, bystanders)

    def feeds(self) -> Iterator[Feed]:
        return (self.feed(slice(1 + BLOCK * block, 1 + BLOCK * (block + 1))) for block in range(self.blocks))


class Generated(NamedTuple):
    """Frame 0, or one block."""

    latents: np.ndarray  # [N, F, H, W, C]
    video: np.ndarray  # [N, T, height, width, 3]
    states: np.ndarray  # [T, P, 6], as published


def _video_states(game: Game, table: PlayerTable) -> np.ndarray:
    """A state row for each video frame, found by undoing the turns before a latent frame's end."""
    turns = np.asarray(table.turns)[..., ::-1]
    states = np.repeat(table.states[:, :, None], VIDEO_PER_LATENT, 2)
    states[..., :3] = table.path
    states[..., 3:5] -= turns.sum(2, keepdims=True) - turns.cumsum(2)
    states[..., 3], states[..., 4] = (
        wrap_degrees(states[..., 3]),
        states[..., 4].clip(-game.pitch_limit, game.pitch_limit),
    )
    return states.swapaxes(1, 2).reshape(-1, game.players, 6)


def generate(session: Session, autoencoder: Autoencoder, replay: Replay, seed: int) -> Iterator[Generated]:
    """Yields frame 0, then block after block."""
    clients = session.start(seed, replay.seats, autoencoder.encode(replay.first_frames), replay.feed(slice(1)))
    decoder = None
    for frames in itertools.chain([clients.client.first], session.run(clients, replay.feeds())):
        video, decoder = autoencoder.decode(frames.latents, decoder)
        states = _video_states(session.spec.game, take(jax.device_get(frames.players), 0))
        yield Generated(np.array(frames.latents), np.asarray(video), states[-video.shape[1] :])
