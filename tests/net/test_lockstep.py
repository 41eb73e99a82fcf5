"""Peers on threads, for models whose latent frames and blocks are shorter than the paper's."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.network import LATENT_SPACE, session
from tests.small import (
    CLOCK,
    LATENT_SHAPE,
    OTHER_CLOCKS,
    assert_close,
    client_weights,
    normal,
    replay,
    small_spec,
    small_state_spec,
)
from wc_jax.client.client import Client
from wc_jax.client.mesh_driver import MeshDriver
from wc_jax.net.messages import Kind, Message, MessageCodec, Refused
from wc_jax.net.peer import Peer
from wc_jax.parallel.mesh import client_mesh
from wc_jax.rollout.peer import play
from wc_jax.world.bank import NOTHING


def client_of(clock, **sampling):
    spec = small_spec(4, clock, sampling={"bank": 3, "opening_blocks": 0, "recent": clock.block} | sampling)
    return Client(spec, small_state_spec(clock), predicts_states=True, shares_scene=True)


@pytest.mark.parametrize(
    ("clock", "sampling", "blocks"),
    [
        pytest.param(OTHER_CLOCKS[1], {}, 3, id="short blocks"),  # tests/play/test_together.py has the shipped model's.
        pytest.param(
            OTHER_CLOCKS[0], {"prefill_every": 2, "retrieval": "first"}, 5, id="carried", marks=pytest.mark.slow
        ),
    ],
)
def test_peers_in_lockstep_play_the_closed_loop_as_the_mesh_does(clock, sampling, blocks):
    client = client_of(clock, **sampling)
    weights = client_weights(client.spec, client.state_spec)
    source = replay(1 + blocks * clock.block, slots=(0, 1), clock=clock)
    source = dataclasses.replace(source, first_latents=normal(2, 1, *LATENT_SHAPE))
    config, keys = session(2, mode="lockstep")
    starts = [source.only(slot) for slot in config.slots]
    peers = [Peer(config, client, weights, starts[n], keys=keys[n], latent_space=LATENT_SPACE) for n in config.slots]
    peers[0].warm_up()
    with peers[0].exchange.links.open(), peers[1].exchange.links.open(), ThreadPoolExecutor(2) as threads:
        played = list(threads.map(lambda peer, start: list(play(peer, start)), peers, starts))

    driver = MeshDriver(client, weights, client_mesh(2))
    state = driver.start(source.infos, source.first_latents, source.at(slice(1)), seed=config.seed)
    for index, inputs in enumerate(source.by_block()):
        state, output = driver.step(state, inputs, index)
        assert output.players.path.shape == (2, clock.block, 4, clock.video_per_latent, 3)
        assert_close(np.stack([blocks[index].latents for blocks in played]), output.latents, 1e-3)
        assert [blocks[index].retrieved for blocks in played] == list(zip(*output.retrieved, strict=True))
        assert_close(played[0][index].players.path, output.players.path[0], 1e-3)
    assert any(block.retrieved[0] != NOTHING for blocks in played for block in blocks)


def test_a_peer_with_other_blocks_is_told_so():
    ours, theirs = (MessageCodec(client_of(dataclasses.replace(CLOCK, block=n)), LATENT_SPACE) for n in (4, 2))
    with pytest.raises(Refused) as refusal:
        ours.decode(theirs.encode(Message(Kind.HELLO, 1, 1, 1, 0, theirs.hello(0.0))))
    assert "blocks of 2 latent frames, not 4" in refusal.value.remark
