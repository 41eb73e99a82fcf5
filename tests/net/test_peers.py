"""Peers on threads, in latest-message mode. tests/play has the processes and lockstep."""

import contextlib
import dataclasses
import threading

import jax
import numpy as np
import pytest

from tests.network import CLIENT, LATENT_SPACE, eventually, session
from tests.small import LATENT_SHAPE, assert_close, client_weights, normal, replay
from wc_jax.net.peer import Peer
from wc_jax.net.session_config import NetworkSimulation
from wc_jax.rollout.peer import play

WEIGHTS = client_weights(CLIENT.spec, CLIENT.state_spec)


@contextlib.contextmanager
def playing(config, keys, slot):
    """Yields the peer and the list of its blocks. It leaves without a word, as a killed one does."""
    source = dataclasses.replace(replay(41), first_latents=normal(4, 1, *LATENT_SHAPE)).only(slot)
    peer = Peer(config, CLIENT, WEIGHTS, source, keys=keys[slot], latent_space=LATENT_SPACE)
    made = []
    stop = threading.Event()
    peer.warm_up()

    def run():
        for block in play(peer, source, 10_000):
            made.append(block)
            if stop.is_set():
                return

    with peer.exchange.links.open():
        (thread := threading.Thread(target=run, daemon=True)).start()
        try:
            yield peer, made
        finally:
            stop.set()
            thread.join()


def sees(made, slot):
    return bool(made) and made[-1].players.states.position[0, slot, 2] > -1000


@pytest.mark.slow
def test_a_peer_dies_and_comes_back_on_the_others_clock_through_delay_and_loss():
    config, keys = session(3, simulate=NetworkSimulation(0.03, 0.02, 0.1))
    with playing(config, keys, 0) as (first, made), playing(config, keys, 2) as (_, beside):
        with playing(config, keys, 1):
            eventually(lambda: sees(made, 1) and sees(made, 2) and sees(beside, 1))
            eventually(lambda: any(block.retrieved[0] in (1, 2) for block in made))
        epoch = first.exchange.inbox.peers[1].epoch
        eventually(lambda: not sees(made, 1) and sees(made, 2))
        eventually(lambda: made[-1].retrieved[0] != 1)
        left = made[-1].number
        with playing(config, keys, 1) as (_, again):
            eventually(lambda: len(again) > 2 and sees(made, 1) and sees(again, 0))
    assert first.exchange.inbox.peers[1].epoch != epoch
    assert again[-1].number > left > len(again)
    own = {block.number: block.players.path[:, 1] for block in again}
    assert any(np.array_equal(block.players.path[:, 1], own.get(block.number)) for block in made + beside)
    assert not any(block.restarts for block in made + again)
    latents = {(slot, block.number): block.latents for slot, run in ((0, made), (2, beside)) for block in run}
    for block in (block for block in made + beside if block.retrieved in latents):
        np.testing.assert_array_equal(block.memory, latents[block.retrieved].astype(np.float16))


@pytest.mark.slow
def test_under_delay_a_peers_memory_is_fetched_ahead():
    config, keys = session(2, simulate=NetworkSimulation(0.3))  # No answer comes within a block's patience.
    with playing(config, keys, 0) as (peer, made), playing(config, keys, 1):
        eventually(lambda: any(block.retrieved[0] == 1 for block in made))
    assert peer.exchange.inbox.peers[1].round_trip > config.patience * CLIENT.spec.clock.block_seconds


def test_a_refresh_repeats_its_bits_and_only_the_last_version_becomes_the_past():
    config, keys = session(1, mode="lockstep")
    source = dataclasses.replace(replay(41), first_latents=normal(4, 1, *LATENT_SHAPE)).only(0)
    first, second, other = source.by_block(3)

    def second_block(opened_with, *revisions):
        peer = Peer(config, CLIENT, WEIGHTS, source, keys=keys[0], latent_space=LATENT_SPACE)
        peer.open(peer.wait(), first).commit()
        block = peer.open(peer.wait(), opened_with)
        versions = [block.draft(inputs).latents for inputs in revisions]
        np.testing.assert_array_equal(block.commit().latents, versions[-1])
        return versions, (peer.state._replace(context=peer.state.context.replace(key=None)), peer.scene)

    (guessed, repeated, changed), state = second_block(second, None, second, other)
    np.testing.assert_array_equal(repeated, guessed)
    assert np.abs(changed - guessed).mean() > 0.01
    (direct,), direct_state = second_block(other.replace(bystanders=second.bystanders), None)
    assert_close((changed, state), (direct, direct_state))
    (caught_up,), _ = second_block(second, other)  # It comes before the first version.
    np.testing.assert_array_equal(caught_up, changed)


def test_a_draft_that_is_not_finite_is_shown_as_the_last_picture():
    config, keys = session(1, mode="lockstep")
    source = dataclasses.replace(replay(41), first_latents=normal(4, 1, *LATENT_SHAPE)).only(0)
    broken = WEIGHTS._replace(generator=jax.tree.map(lambda x: np.nan * x, WEIGHTS.generator))
    peer = Peer(config, CLIENT, broken, source, keys=keys[0], latent_space=LATENT_SPACE)
    shown = peer.open(peer.wait(), next(source.by_block())).draft()
    np.testing.assert_array_equal(shown.latents, source.first_latents[0].repeat(4, 0))


def test_a_peer_that_hears_nothing_plays_on_alone():
    config, keys = session(3, simulate=NetworkSimulation(loss=1.0))
    with playing(config, keys, 0) as (_, made), playing(config, keys, 1):
        eventually(lambda: len(made) > 1)
    assert not sees(made, 1)
    assert np.isfinite(made[-1].latents).all()
