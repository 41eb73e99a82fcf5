import collections
import dataclasses

import jax
import numpy as np
import pytest

from tests.network import CLIENT, LATENT_SPACE
from tests.small import normal, replay
from wc_jax.client.window import MemoryBlock
from wc_jax.game import DOOM
from wc_jax.game.combat import Hitscan
from wc_jax.net import dead_reckoning, messages
from wc_jax.net.messages import Kind, Message, MessageCodec, Refused
from wc_jax.world.frames import take
from wc_jax.world.table import with_history

GAME = dataclasses.replace(DOOM, combat=Hitscan(button="forward", health=100, damage=5, frames_dead=12))
FIGHTER = dataclasses.replace(CLIENT, spec=dataclasses.replace(CLIENT.spec, game=GAME))
CODEC = MessageCodec(FIGHTER, LATENT_SPACE)


def column(block=1, slot=2):
    return take(replay(41).players, np.s_[1 + 4 * block : 5 + 4 * block, slot])


def memory_block():
    latents = normal(4, 3, 4, 6).astype(np.float16)
    controls = take(replay(41).inputs.controls, np.s_[2, 5:9])
    return MemoryBlock(latents, controls, np.asarray(column().states.camera(DOOM)), column())


def encoded(kind, body, codec=CODEC):
    return codec.encode(Message(kind, 2, 7, 0, 0, body))


def test_a_block_arrives_as_it_was_sent():
    block = memory_block()
    got = messages.memory_from_payload(
        CODEC.decode(encoded(Kind.BLOCK, messages.block_payload(block))).payload, block.controls
    )
    want = block.replace(controls=block.controls.replace(state_input=0 * block.controls.state_input))
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), got, want)


@pytest.mark.parametrize("seed", range(3))
def test_no_bytes_crash_the_decoder_and_what_passes_is_in_range(seed):
    rng = np.random.default_rng(seed)
    outcomes = collections.Counter()
    bodies = {kind: CODEC.blank(kind) for kind in Kind} | {Kind.HELLO: CODEC.hello(1.0)}
    bodies |= {Kind.PLAYER_STATE: messages.player_payload(column()), Kind.BLOCK: messages.block_payload(memory_block())}
    samples = [encoded(kind, body) for kind, body in bodies.items()]
    for _ in range(3000):
        data = bytearray(samples[rng.integers(len(samples))])
        for at in rng.integers(rng.choice([33, len(data)]), size=rng.integers(4)):
            data[at] = rng.choice([0, 255, 127, rng.integers(256)])
        data = [data, data[: rng.integers(len(data))], data + rng.bytes(rng.choice([1, 5000])), rng.bytes(40)][
            rng.choice(4, p=[0.7, 0.1, 0.1, 0.1])
        ]
        try:
            message = CODEC.decode(bytes(data))
        except Refused as refusal:
            outcomes[refusal.reason] += 1
        else:
            outcomes["passed"] += 1
            assert CODEC.encode(message) == data
            assert all(np.isfinite(rows).all() for rows in message.payload.values())
            assert np.max(message.payload.get("weapons", 0)) < len(DOOM.weapons)
    assert outcomes.keys() == {"passed", "malformed", "oversized", "other_version", "other_world", "too_fast"}


@pytest.mark.parametrize(("value", "reason"), [(np.nan, "malformed"), (np.inf, "malformed"), (500, "too_fast")])
def test_an_impossible_path_is_refused(value, reason):
    path = column().path.copy()
    path[1, 1, 0] = value
    with pytest.raises(Refused) as refusal:
        CODEC.decode(encoded(Kind.PLAYER_STATE, messages.player_payload(column().replace(path=path))))
    assert refusal.value.reason == reason


def test_another_game_or_autoencoder_is_refused_by_name():
    spec = dataclasses.replace(CLIENT.spec, game=dataclasses.replace(DOOM, name="heretic"))
    others = {
        "game 'heretic', which is not this 'doom'": MessageCodec(dataclasses.replace(CLIENT, spec=spec), LATENT_SPACE),
        "autoencoder cdcdcdcdcdcdcdcd, not abababababababab": MessageCodec(FIGHTER, "cd" * 32),
        "other model sizes or session settings": MessageCodec(FIGHTER, LATENT_SPACE, "lockstep"),
        "'doom' with other settings": MessageCodec(CLIENT, LATENT_SPACE),
    }
    for words, other in others.items():
        with pytest.raises(Refused) as refusal:
            CODEC.decode(encoded(Kind.HELLO, other.hello(1.0), other))
        assert words in refusal.value.remark


def test_carrying_a_player_on_beats_leaving_it_where_it_was():
    pairs = [(column(block, slot), column(block + 1, slot)) for block in range(9) for slot in range(4)]
    carried = [
        np.linalg.norm(dead_reckoning.extrapolate_peer(DOOM, a, holding=True).path - b.path, axis=-1) for a, b in pairs
    ]
    frozen = [np.linalg.norm(a.path[-1, -1] - b.path, axis=-1) for a, b in pairs]
    assert np.mean(carried) < 0.8 * np.mean(frozen)


def test_a_lost_message_leaves_no_error_in_where_a_peer_looks():
    before = with_history(DOOM, take(replay(41).players, slice(5)))
    later = take(replay(41).players, slice(13, 17))
    naive, mended = (
        np.abs((with_history(DOOM, table, before).history.yaw - later.states.yaw + 180) % 360 - 180)[:, 1:].max()
        for table in (later, dead_reckoning.with_missed_turns(DOOM, jax.device_put(later), before.history, 0))
    )
    assert mended < 0.01
    assert naive > 5
