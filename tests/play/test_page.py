"""The page's server and a person's controls, without a model."""

import asyncio
import types

import aiohttp
import jax
import numpy as np
import pytest

from tests.small import replay
from wc_jax.game import DOOM
from wc_jax.net.guesses import carried_on
from wc_jax.play.pilots import Cockpit, Hands, Intent, Script, key_map
from wc_jax.play.server import Server
from wc_jax.world.frames import take


def serve(test):
    seats = [types.SimpleNamespace(slot=slot, hands=None) for slot in range(2)]
    server = Server(seats, {"seats": [], "keys": key_map(DOOM)}, "127.0.0.1")

    async def run():
        async with server.listening(0) as link, aiohttp.ClientSession() as client:
            await test(link, client, seats, server)

    asyncio.run(run())


def test_only_its_own_origin_gets_in_and_any_other_name_needs_the_token():
    async def test(link, client, seats, server):
        async def status(query="", **headers):
            async with client.get(link + query, headers=headers) as response:
                return response.status

        assert await status() == await status(Host="localhost:9000", Origin="http://localhost:9000") == 200
        assert await status(Host="game.example") == await status("?token=é", Host="game.example") == 403
        assert await status(f"?token={server._token}", Host="game.example") == 200
        with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
            await client.ws_connect(link + "socket", origin="http://localhost:1")
        server._host = "192.0.2.1"  # As if it listened there.
        client.cookie_jar.clear()
        assert await status() == 403

    serve(test)


def test_a_seat_has_one_person_and_is_freed_when_that_tab_misbehaves():
    async def test(link, client, seats, server):
        async def seating(tab, **expected):
            while (await tab.receive_json(timeout=60)).get("seating") != expected:
                pass

        first, second = [await client.ws_connect(link + "socket") for _ in range(2)]
        await first.send_json({"seat": 1, "held": ["forward", "<script>"]})
        await seating(first, taken=[1], own=1)
        await second.send_json({"seat": 1, "held": ["back"]})
        await seating(first, taken=[1], own=1)
        assert seats[1].hands.take()[0].frames_down == {"forward": 16}
        await first.send_str('{"seat": 1, "turn": [NaN, 0]}')
        await seating(second, taken=[1], own=None)
        await seating(second, taken=[], own=None)

    serve(test)


def test_a_tap_between_two_blocks_is_not_lost_and_counts_once():
    hands = Hands()
    hands.update({"back", "turn_left"}, (0, 3), 10.0)
    hands.update({"turn_left"}, (0, 0), 20.0)
    (first, stamp), (second, no_stamp) = hands.take(), hands.take()
    assert (first.frames_down["back"], first.turn[1], stamp) == (4, 67, 10.0)
    assert ("back" in second.frames_down, second.turn[1], no_stamp) == (False, 64, None)


def test_live_controls_have_the_form_of_recorded_ones():
    source = replay(41).only(1)
    feed = Cockpit(DOOM, source).feed(Intent({"forward": 6}, np.array([30.0, 32.0])))
    assert jax.tree.map(np.shape, feed) == jax.tree.map(np.shape, next(source.feeds()))
    assert feed.inputs.controls.buttons.reshape(16, 4).sum(0).tolist() == [6, 0, 0, 0]
    np.testing.assert_allclose(feed.own.turns.reshape(16, 2), [[0, 2]] * 16, 1e-6)  # Doom's players never look up.
    own = take(feed.own, 0)
    moved = carried_on(DOOM, own.replace(substeps=own.substeps[[0] * 4]), True).path[-1, -1] - own.path[0, 0]
    yaw = np.radians(own.states[0, 3])
    assert np.dot(moved[:2], [np.cos(yaw), np.sin(yaw)]) > 100


def test_a_script_turns_to_the_only_player_who_is_there():
    states = np.float32([[0, 0, 0, 0, 0, 1], [200, 200, 0, 0, 0, 1], [0, -9, -1e5, 0, 0, 1], [0, -9, 0, 0, 0, 0]])
    intent = Script(DOOM, 0).act(states)
    assert intent.turn[1] == pytest.approx(45)
    assert intent.frames_down["forward"]
