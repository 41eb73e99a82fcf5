import dataclasses
import functools

import jax
import numpy as np
import pytest

from tests.small import (
    LATENT_SHAPE,
    assert_close,
    client_weights,
    normal,
    random_params,
    replay,
    small_spec,
)
from wc_jax.client.client import Client, Weights
from wc_jax.client.mesh_driver import MeshDriver
from wc_jax.models import serving
from wc_jax.parallel.mesh import client_mesh

SPEC = small_spec(4)
FIRST = normal(4, 1, *LATENT_SHAPE)


@functools.cache
def driver(devices, spec=SPEC):
    return MeshDriver(Client(spec), client_weights(spec), client_mesh(devices))


def play(driver, source, seed=0):
    """The generated latents [N, F - 1, ...]."""
    state = driver.start(source.infos, FIRST[source.infos.slot], source.at(slice(1)), seed=seed)
    blocks = []
    for index, inputs in enumerate(source.by_block()):
        state, output = driver.step(state, inputs, index)
        blocks.append(np.asarray(output.latents))
    return np.concatenate(blocks, 1)


def test_a_block_on_several_devices_equals_one_on_a_single_device():
    assert_close(play(driver(4), replay(5)), play(driver(1), replay(5)))


@pytest.mark.parametrize(
    ("sampling", "frames"),
    [({}, 9), pytest.param({"opening_blocks": 1, "prefill_every": 4}, 13, marks=pytest.mark.slow)],
)
def test_a_client_that_is_split_over_four_devices_equals_one_on_a_single_device(sampling, frames):
    spec = small_spec(4, generator={"heads": 4, "text_dim": 8, "text_len": 40, "layers": 1}, sampling=sampling)
    prompt = normal(1, 3, 8)
    weights = Weights(serving.for_clients(spec.generator, random_params(spec), prompt), prompt)
    meshes = [client_mesh(1, chips=chips) for chips in (4, 1)]
    placed = [jax.device_put(weights, serving.shardings(weights, mesh)) for mesh in meshes]
    drivers = [MeshDriver(Client(spec), *pair) for pair in zip(placed, meshes, strict=True)]
    hidden = placed[0].generator["blocks"].layers[0]["ffn"]["hidden"]["kernel"]
    assert hidden.addressable_shards[0].data.size == hidden.size // 4
    assert_close(*(play(own, replay(frames, slots=(1,))) for own in drivers))


def test_a_peers_messages_say_what_the_recording_would():
    assert_close(play(driver(1), replay(9, slots=(2,)))[0], play(driver(1), replay(9))[2], 1e-3)


def test_clients_see_what_their_peers_publish():
    source = replay(5)
    source = dataclasses.replace(source, inputs=source.inputs.replace(visible=np.ones_like(source.inputs.visible)))
    states = jax.tree.map(np.copy, source.players.states)
    yaw = np.radians(states.yaw[:, 0])
    states.position[:, 1, :2] = states.position[:, 0, :2] + 100 * np.stack([np.cos(yaw), np.sin(yaw)], -1)
    moved = dataclasses.replace(source, players=source.players.replace(states=states))
    assert not moved.at(slice(1, 5)).bystanders.states.position.any()
    assert np.abs(play(driver(4), moved)[0] - play(driver(4), source)[0]).max() > 0.01


def test_after_compiling_ahead_the_block_after_the_opening_compiles_nothing():
    own = driver(1, small_spec(4, sampling={"opening_blocks": 1}, generator={"layers": 1}))
    source = replay(9, slots=(1,))
    first, second = source.by_block()
    state = own.start(source.infos, FIRST[1:2], source.at(slice(1)), seed=0)
    own.compile_ahead(state, first)
    state, _ = own.step(state, first, 0)
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiled.append(event))
    own.step(state, second, 1)
    assert not [event for event in compiled if "backend_compile" in event or "mlir" in event]


@pytest.mark.parametrize(("clients", "devices"), [(1, 1), (3, 3), (4, 4), (10, 2), (16, 4)])
def test_every_device_gets_as_many_clients(clients, devices):
    assert client_mesh(clients).size == devices
    assert client_mesh(clients, chips=2).devices.shape == (2 - clients % 2, 2)
