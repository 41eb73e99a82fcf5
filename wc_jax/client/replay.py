"""The inputs of a recorded round, which a session plays back block by block."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from wc_jax.client.block import PlayerInputs
from wc_jax.client.world import BlockInputs
from wc_jax.game.clock import Clock
from wc_jax.world.frames import PlayerInfo, take
from wc_jax.world.table import PlayerTable


@dataclasses.dataclass(frozen=True)
class Replay:
    """F latent frames of a round for N clients, on the host. A live session has only frame 0."""

    infos: PlayerInfo  # [N]
    first_latents: np.ndarray  # [N, 1, H, W, C]: all that clients are given of the video
    inputs: PlayerInputs  # [N, F]
    players: PlayerTable  # [F, P]
    clock: Clock

    @property
    def blocks(self) -> int:
        """The number of whole blocks after frame 0."""
        return (len(self.players.weapons) - 1) // self.clock.block

    @property
    def teams(self) -> np.ndarray:
        """The team of each of the P players."""
        return np.asarray(self.infos.teams[0])

    def crowded(self, count: int) -> "Replay":
        """Returns a round of `count` players who all run a client.

        The added players start where the others do, and play their controls from later in the round.
        """
        copy, source = np.divmod(np.arange(count), len(self.first_latents))
        length = self.clock.block * self.blocks
        head_start = self.clock.block * (copy[:, None] * self.blocks // (copy[-1] + 1))
        frames = np.insert(1 + (np.arange(length) + head_start) % length, 0, 0, 1)
        slots = np.asarray(self.infos.slot)[source]
        teams = np.tile(self.teams[slots], (count, 1))
        controls = take(self.inputs.controls, (source[:, None], frames))
        return Replay(
            PlayerInfo(np.arange(count, dtype=np.int32), teams, self.infos.map_id[source]),
            self.first_latents[source],
            PlayerInputs(controls, np.zeros((*frames.shape, count), bool)),
            take(self.players, (frames.T, slots)),
            self.clock,
        )

    def only(self, slot: int) -> "Replay":
        """Returns the same round with just the client in `slot`."""
        own = take((self.infos, self.first_latents, self.inputs), self.infos.slot == slot)
        return Replay(*own, self.players, self.clock)

    def at(self, frames: slice) -> BlockInputs:
        """Returns the inputs of some latent frames."""
        table = take(self.players, frames)
        slots = np.asarray(self.infos.slot)
        own = jax.tree.map(lambda x: x[:, slots].swapaxes(0, 1), table)
        bystanders = jax.tree.map(np.copy, table)
        for array in jax.tree.leaves(bystanders):
            array[:, slots] = 0
        return BlockInputs(take(self.inputs, np.s_[:, frames]), own, bystanders)

    def by_block(self, blocks: int | None = None) -> Iterator[BlockInputs]:
        """Yields the inputs of each block. For more `blocks` than it has, the round is played again."""
        count = self.blocks if blocks is None else blocks
        starts = (1 + self.clock.block * (block % self.blocks) for block in range(count))
        return (self.at(slice(start, start + self.clock.block)) for start in starts)
