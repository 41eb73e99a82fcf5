"""A control source that replays a recorded round, and the video that a session makes of it."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from wc_jax.client.block import Inputs
from wc_jax.client.session import Feed, Played, Session
from wc_jax.game import BLOCK, VIDEO_PER_LATENT, Game
from wc_jax.geometry import wrap_degrees
from wc_jax.models.autoencoder import Autoencoder
from wc_jax.parallel import hosts
from wc_jax.world.bank import NOTHING
from wc_jax.world.frames import Seat, take
from wc_jax.world.table import PlayerTable


@dataclasses.dataclass(frozen=True)
class Replay:
    """F latent frames of a round for N clients, on the host."""

    seats: Seat  # [N, ...]
    first_latents: np.ndarray  # [N, 1, H, W, C]: all that clients are given of the video
    inputs: Inputs  # [N, F, ...]
    players: PlayerTable  # [F, P, ...]

    @property
    def blocks(self) -> int:
        return len(self.players.weapons) // BLOCK

    def crowded(self, count: int) -> "Replay":
        """A round of `count` players who all run a client. The added ones start where the others do, and play their
        controls from later in the round."""
        copy, source = np.divmod(np.arange(count), len(self.first_latents))
        later = (np.arange(BLOCK * self.blocks) + BLOCK * (copy[:, None] * self.blocks // (copy[-1] + 1))) % (
            BLOCK * self.blocks
        )
        frames, columns = np.insert(1 + later, 0, 0, 1), np.asarray(self.seats.slot)[source]
        teams = np.tile(np.asarray(self.seats.teams)[0, columns], (count, 1))
        controls = take(self.inputs.controls, (source[:, None], frames))
        return Replay(
            Seat(np.arange(count, dtype=np.int32), teams, self.seats.map_id[source]),
            self.first_latents[source],
            Inputs(controls, np.zeros((*frames.shape, count), bool)),
            take(self.players, (frames.T, columns)),
        )

    def only(self, slot: int) -> "Replay":
        """For just that client."""
        return Replay(*take((self.seats, self.first_latents, self.inputs), self.seats.slot == slot), self.players)

    def feed(self, frames: slice) -> Feed:
        table, slots = take(self.players, frames), np.asarray(self.seats.slot)
        own = jax.tree.map(lambda x: x[:, slots].swapaxes(0, 1), table)
        bystanders = jax.tree.map(np.copy, table)
        for column in jax.tree.leaves(bystanders):
            column[:, slots] = 0
        return Feed(take(self.inputs, np.s_[:, frames]), own, bystanders)

    def feeds(self, blocks: int | None = None) -> Iterator[Feed]:
        """For more `blocks` than it has, the round is played again."""
        starts = (1 + BLOCK * (block % self.blocks) for block in range(blocks or self.blocks))
        return (self.feed(slice(start, start + BLOCK)) for start in starts)


class Generated(NamedTuple):
    """Frame 0, or one block."""

    latents: np.ndarray  # [N, F, H, W, C]
    video: np.ndarray  # [N, T, height, width, 3]
    states: np.ndarray  # [T, P, 6], as published
    retrieved: np.ndarray  # [N, 2]: the memory's owner and block number, or -1
    restarts: np.ndarray  # [N], so far


def video_states(game: Game, table: PlayerTable) -> np.ndarray:
    """A state row for each video frame, found by undoing the turns before a latent frame's end."""
    turns = np.asarray(table.turns)[..., ::-1]
    states = np.repeat(table.states[:, :, None], VIDEO_PER_LATENT, 2)
    states[..., :3] = table.path
    states[..., 3:5] -= turns.sum(2, keepdims=True) - turns.cumsum(2)
    states[..., 3] = wrap_degrees(states[..., 3])
    states[..., 4] = states[..., 4].clip(-game.pitch_limit, game.pitch_limit)
    return states.swapaxes(1, 2).reshape(-1, game.players, 6)


def generate(
    session: Session, autoencoder: Autoencoder, replay: Replay, seed: int, blocks: int | None = None
) -> Iterator[Generated]:
    """Yields frame 0, then block after block. All of a session's hosts must run it, and only the first gets them.

    The devices are kept a block ahead, so that they generate and decode while the caller writes.
    """
    state = session.start(seed, replay.seats, replay.first_latents, replay.feed(slice(1)))
    autoencoder = autoencoder.on_device()
    first = state.client.first
    nothing = np.full((len(replay.first_latents), 2), NOTHING)
    given = Played(hosts.gather(first.latents), hosts.gather(first.players), nothing, np.zeros(len(nothing), int))

    def started() -> Iterator[tuple[Played, jax.Array]]:
        decoder = None
        for played in itertools.chain([given], session.run(state, replay.feeds(blocks))):
            if session.spans_hosts and played is not given:  # On one host, each device decodes its own clients.
                played = hosts.gather(played)
            if hosts.is_first() or not session.spans_hosts:
                video, decoder = autoencoder.decode(played.latents, decoder)
                yield played, video

    for block, _ in itertools.pairwise(itertools.chain(started(), [None])):
        (latents, players, retrieved, restarts), video = jax.device_get(block)
        states = video_states(session.program.spec.game, take(players, 0))
        yield Generated(latents, video, states[-video.shape[1] :], retrieved, restarts)
