"""What a page is told with each block about the other peers and about the fight."""

import math

import numpy as np

from wc_jax.client.fighting import Heard
from wc_jax.models.spec import ModelSpec
from wc_jax.net.inbox import Inbox
from wc_jax.system.files import Record
from wc_jax.world import tally


def of_peers(inbox: Inbox, number: int) -> list[Record]:
    """Returns how each other peer is doing in block `number`."""
    present = inbox.present()
    rows = []
    for slot, peer in inbox.peers.items():
        state = "refused" if slot in inbox.refusals else "has left" if peer.states else "not here yet"
        if slot in present:
            state = "in time" if max(list(peer.states)) >= number else "late"
        ping = round(1e3 * peer.round_trip) if slot in present and math.isfinite(peer.round_trip) else None
        rows.append({"slot": slot, "state": state, "ping": ping, "remark": inbox.refusals.get(slot)})
    return rows


def of_fight(spec: ModelSpec, heard: Heard, slot: int) -> Record:
    """Returns the health and the wounds of the player in `slot`, who has killed whom, and the round's seconds left."""
    rule = spec.game.combat
    tallies, present = heard
    assert rule is not None
    return {
        "health": int(tallies.health(rule)[slot]),
        "wounds": tallies.wounds[slot].tolist(),
        "kills": tally.kills(tallies, np.asarray(present)).tolist(),
        "seconds": float(tally.fighting_blocks(rule, spec.clock, tallies.block[slot]) * spec.clock.block_seconds),
    }
