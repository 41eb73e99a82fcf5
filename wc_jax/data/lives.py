"""The lives in a round whose players respawn. A respawn is a cut in its player's view, which nothing may span."""

from collections.abc import Mapping

import jax
import numpy as np

from wc_jax.data.ticks import Ticks
from wc_jax.world.table import MAX_FRAMES_DEAD, PlayerTable


def spans(ticks: Ticks, step: int, frames: int) -> list[range]:
    """Returns which of the first `frames` latent frames, which are `step` ticks apart, lie in each of the lives."""
    edges = np.flatnonzero(np.diff(ticks.states.alive, prepend=False, append=False))
    offsets = np.append(ticks.offsets, step * frames)[edges]
    return [
        range(*ends) for ends in np.minimum(-(-offsets // step), frames).reshape(-1, 2).tolist() if ends[0] < ends[1]
    ]


def with_corpses(players: PlayerTable, tables: Mapping[int, Ticks], start: int, step: int) -> PlayerTable:
    """Adds to the history of `players` the corpses that lie there already at its first frame, the tick offset `start`.

    The result is as if the history had been kept from the start of the round, in latent frames of `step` ticks.
    """
    history = jax.tree.map(np.array, players.history)
    earlier = np.arange(start, -1, -step)
    for slot, ticks in tables.items():
        states = ticks.states[ticks.last_row(earlier)]
        if since := states.alive.argmax():
            lying = np.flatnonzero(np.cumprod(~players.states.alive[:, slot]))
            history.corpse[lying, slot] = True
            history.frames_dead[lying, slot] = np.minimum(since + lying, MAX_FRAMES_DEAD)
            history.last_alive_at[lying, slot] = states.position[since]
    return players.replace(history=history)
