"""How hits become wounds, deaths and scores among peers that have no server.

The shooter judges a hit, and the victim owns its health. Each publishes totals and not events, so a lost or repeated
message changes nothing. Each also repeats what the other has told it, so a peer that starts again gets its totals
back. A life is known by the block with which it began, and hits on an earlier life are void.
"""

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from wc_jax.arrays import Array
from wc_jax.game.clock import Clock
from wc_jax.game.combat import CEASEFIRE_SECONDS, Hitscan


class Tally(flax.struct.PyTreeNode):
    """One player's account of the present round. Its arrays have an entry for each of the P players."""

    block: Array  # The number of the block up to whose end it counts, or -1 before the first.
    born: Array  # The block with which the player's life began. While it is dead, that of its next life.
    wounds: Int[Array, " P"]  # The hits that it has taken from each in this life.
    deaths: Int[Array, " P"]  # How often each has killed it.
    lives: Int[Array, " P"]  # Each one's `born`, as last heard.
    hits: Int[Array, " P"]  # Its hits on each of those lives.
    kills: Int[Array, " P"]  # How often each has said that this player killed it.

    @classmethod
    def blank(cls, players: int) -> "Tally":
        """Returns the tally of a player who has yet to play its first block."""
        return cls(np.int32(-1), np.int32(0), *np.zeros((5, players), np.int32))

    @property
    def alive(self) -> Array:
        """Whether the player is alive in the tally's block."""
        return self.born <= self.block

    def health(self, rule: Hitscan) -> Array:
        """Returns the player's health in the tally's block."""
        return self.alive * (rule.health - rule.damage * self.wounds.sum(-1))


def fighting_blocks(rule: Hitscan, clock: Clock, block: Array | int) -> Array | int:
    """Returns the blocks from number `block` on in which shots still hurt. It is 0 or less during the ceasefire."""
    length = clock.blocks(rule.round_seconds)
    return length - clock.blocks(CEASEFIRE_SECONDS) - block % length


def at_block(rule: Hitscan, clock: Clock, tally: Tally, block: Array) -> Tally:
    """Returns `tally` as it stands when `block` begins. That is a new one, if a round has begun since."""
    start = block - block % clock.blocks(rule.round_seconds)
    new = jax.tree.map(jnp.zeros_like, tally).replace(born=jnp.where(tally.block < 0, block, start))
    return jax.tree.map(lambda a, b: jnp.where(tally.block < start, a, b), new, tally).replace(block=block)


def as_shooter(own: Tally, slot: Array, others: Tally, heard: Bool[Array, " P"]) -> Tally:
    """Returns the `own` tally of the player in `slot`, with what the `others` [P] say of its hits and kills."""
    hits = jnp.maximum(own.hits * (own.lives == others.born), others.wounds[:, slot])
    return own.replace(
        lives=jnp.where(heard, others.born, own.lives),
        hits=jnp.where(heard, hits, own.hits),
        kills=jnp.maximum(own.kills, heard * others.deaths[:, slot]),
    )


def as_victim(rule: Hitscan, clock: Clock, own: Tally, slot: Array, others: Tally, enemies: Bool[Array, " P"]) -> Tally:
    """Returns the `own` tally of the player in `slot`, after the hits that its `enemies` among the `others` claim.

    In one block it takes no more from anyone than a weapon can fire. Any further hits wait for the next.
    """
    claimed = others.hits[:, slot] * (enemies & own.alive & (others.lives[:, slot] == own.born))
    new = jnp.clip(claimed - own.wounds, 0, clock.block_frames)
    wounded = own.replace(wounds=own.wounds + new)
    dies = own.alive & (wounded.health(rule) <= 0)
    return own.replace(
        born=jnp.where(dies, own.block + -(-rule.frames_dead // clock.block_frames), own.born),
        wounds=wounded.wounds * ~dies,
        deaths=own.deaths.at[new.argmax()].add(dies),
    )


def kills(tallies: Tally, present: Bool[np.ndarray, " P"]) -> Int[np.ndarray, "P P"]:
    """Returns how often each player has killed each other one. That is the victim's word, while it is `present`."""
    return np.where(present, tallies.deaths.T, tallies.kills * present[:, None])
