"""A control source that replays a recorded round, and the video that a session makes of it."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from wc_jax.client.block import Inputs
from wc_jax.client.session import Feed, Session
from wc_jax.game import BLOCK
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
        published = jax.tree.map(lambda x: x[:, slots].swapaxes(0, 1), table)
        bystanders = jax.tree.map(np.copy, table)
        for column in jax.tree.leaves(bystanders):
            column[:, slots] = 0
        return Feed(take(self.inputs, np.s_[:, frames]), published, bystanders)

    def feeds(self) -> Iterator[Feed]:
        return (self.feed(slice(1 + BLOCK * block, 1 + BLOCK * (block + 1))) for block in range(self.blocks))


def generate(
    session: Session, autoencoder: Autoencoder, replay: Replay, seed: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields latents [N, F, H, W, C] and video [N, T, height, width, 3]: for frame 0, then block by block."""
    first = autoencoder.encode(replay.first_frames)
    clients = session.start(seed, replay.seats, first, replay.feed(slice(1)))
    video, decoder = autoencoder.decode(clients.first.latents)
    yield np.asarray(first), np.asarray(video)
    for latents in session.run(clients, replay.feeds()):
        video, decoder = autoencoder.decode(latents, decoder)
        yield np.asarray(latents), np.asarray(video)
