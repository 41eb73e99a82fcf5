"""Sessions on loopback, of small random models."""

import time

from tests.small import small_spec, small_state_spec
from wc_jax.client.client import Client
from wc_jax.net.session_config import Keys, Member, SessionConfig, free_addresses

CLIENT = Client(
    small_spec(4, sampling={"bank": 3, "opening_blocks": 0}),
    small_state_spec(),
    predicts_states=True,
    shares_scene=True,
)
LATENT_SPACE = "ab" * 32


def session(count, secure=True, **settings):
    keys = [Keys.new() if secure else None for _ in range(count)]
    members = (Member(slot, at, keys[slot] and keys[slot].public) for slot, at in enumerate(free_addresses(count)))
    return SessionConfig(tuple(members), **settings), keys


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result
