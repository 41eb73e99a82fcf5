"""Sessions on loopback, of small random models."""

import time

from tests.small import small_heads, small_spec
from wc_jax.client.program import Program
from wc_jax.net.roster import Keys, Member, Roster, free_addresses

PROGRAM = Program(small_spec(4, sampling={"bank": 3, "opening_blocks": 0}), small_heads(), True, True)
CODEC = "ab" * 32


def session(count, secure=True, **settings):
    keys = [Keys.new() if secure else None for _ in range(count)]
    members = (Member(slot, at, keys[slot] and keys[slot].public) for slot, at in enumerate(free_addresses(count)))
    return Roster(tuple(members), **settings), keys


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result
