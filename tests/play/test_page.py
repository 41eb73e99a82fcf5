"""The page's server and a person's controls, without a model."""

import asyncio
import types

import aiohttp
import pytest

from tests.small import states_of
from wc_jax.game import DOOM
from wc_jax.play.controllers import BlockPlan, Bot, KeyboardInput, key_map
from wc_jax.play.server import Server


def serve(test):
    seats = [types.SimpleNamespace(slot=slot, keyboard=None) for slot in range(2)]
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
        assert seats[1].keyboard.take(16)[0].frames_down == {"forward": 16}
        await first.send_str('{"seat": 1, "turn": [NaN, 0]}')
        await seating(second, taken=[1], own=None)
        await seating(second, taken=[], own=None)

    serve(test)


def test_a_tap_between_two_blocks_is_not_lost_and_counts_once():
    keyboard = KeyboardInput()
    keyboard.update({"back", "turn_left"}, (0, 3), 10.0)
    keyboard.update({"turn_left"}, (0, 0), 20.0)
    first, stamp = keyboard.take(16)
    second, no_stamp = keyboard.take(16)
    assert (first.frames_down["back"], first.yaw, stamp) == (4, 67, 10.0)
    assert ("back" in second.frames_down, second.yaw, no_stamp) == (False, 64, None)


def test_a_plan_holds_keys_for_their_frames_and_turns_no_faster_than_allowed():
    actions = BlockPlan({"forward": 6, "turn_left": 16}, yaw=32.0, pitch=30.0).actions(DOOM, 16, max_yaw=9, max_pitch=0)
    assert [list(action.buttons) for action in actions] == [["forward"]] * 6 + [[]] * 10
    assert {(action.yaw, action.pitch) for action in actions} == {(2, 0)}


def test_a_bot_turns_to_the_only_player_who_is_there():
    states = states_of([[0, 0, 0, 0, 0, 1], [200, 200, 0, 0, 0, 1], [0, -9, -1e5, 0, 0, 1], [0, -9, 0, 0, 0, 0]])
    plan = Bot(DOOM, 0).act(states, 16)
    assert plan.yaw == pytest.approx(45)
    assert plan.frames_down["forward"]
