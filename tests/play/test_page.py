"""The page's server and a person's controls, without a model."""

import asyncio
import time

import aiohttp
import jax
import numpy as np
import pytest

from data_pipeline.doom import arena
from tests.small import SHIPPED_CLOCK, shipped_model, shipped_round, states_of
from wc_jax.api import actions
from wc_jax.game import COUNTER_STRIKE, DEATHMATCH, DOOM
from wc_jax.play import opening
from wc_jax.play import server as page
from wc_jax.play.bot import BlockPlan, Bot
from wc_jax.play.hands import Hands, key_map
from wc_jax.play.server import Server
from wc_jax.world.controls import Controls, encode_turn
from wc_jax.world.frames import take


class Seat:
    hands = None

    def __init__(self, slot):
        self.slot = slot

    def new_hands(self):
        self.hands = Hands(4, 17.5, (0, 10))
        return self.hands


async def heard(tab, kind, **expected):
    """Returns the tab's next message of a `kind` that has the `expected` values."""
    while not (found := (await tab.receive_json(timeout=60)).get(kind)) or not expected.items() <= found.items():
        pass
    return found


def serve(test):
    seats = [Seat(slot) for slot in range(2)]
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


def test_a_seat_has_one_person_and_is_kept_a_while_for_a_tab_that_has_gone(monkeypatch):
    async def test(link, client, seats, server):
        first, second, reloaded = [await client.ws_connect(link + "socket") for _ in range(3)]
        await first.send_json({"place": {"name": "first", "seat": 1}})
        hands = (await heard(first, "seating", taken=[1], own=1))["hands"]
        await first.send_json({"hands": hands, "held": ["forward", "<script>"]})
        await second.send_json({"place": {"name": "second", "seat": 1}, "hands": hands, "held": ["back"]})
        await heard(first, "seating", taken=[1], own=1)
        assert seats[1].hands.next_block(0)[0][-1].buttons == ["forward"]

        await first.send_str('{"turned": [NaN, 0]}')
        async for _ in first:  # Until it is closed.
            pass
        await second.send_json({"place": {"name": "second", "seat": 1}})
        await reloaded.send_json({"place": {"name": "first", "seat": 1}})
        await heard(reloaded, "seating", own=1)
        monkeypatch.setattr(page, "_KEPT_SECONDS", 0)
        await reloaded.close()
        await heard(second, "seating", taken=[1], own=None)
        await heard(second, "seating", taken=[])
        await second.send_json({"place": {"name": "second", "seat": 1}})
        await heard(second, "seating", own=1)

    serve(test)


def test_a_seat_outlasts_watching_a_duplicate_and_closing_but_not_being_left(monkeypatch):
    async def test(link, client, seats, server):
        first, duplicate, reopened = [await client.ws_connect(link + "socket") for _ in range(3)]
        await first.send_json({"place": {"name": "mine", "seat": 1}})
        hands = (await heard(first, "seating", own=1))["hands"]
        await first.send_json({"place": {"name": "mine", "seat": 1, "spectate": True}})
        await heard(first, "seating", own=1, hands=hands, spectating=True)
        await duplicate.send_json({"place": {"name": "mine", "seat": 1}})
        await heard(duplicate, "seating", own=None, yours=[1])
        assert seats[1].hands.name == hands
        await first.close()
        await heard(duplicate, "seating", own=1)
        monkeypatch.setattr(page, "_KEPT_SECONDS", 0)
        await duplicate.close()
        await heard(reopened, "seating", taken=[1])
        await heard(reopened, "seating", taken=[])
        await reopened.send_json({"place": {"name": "mine"}})
        await heard(reopened, "seating", own=1)
        await reopened.send_json({"place": {"name": "mine", "seat": -1}})
        await heard(reopened, "seating", own=None, taken=[])

    serve(test)


def test_a_refreshed_frame_replaces_one_that_is_waiting_or_on_screen_but_no_older_one():
    async def test(link, client, seats, server):
        tab = await client.ws_connect(link + "socket")
        await tab.send_json({"place": {"name": "", "seat": 0}})
        await heard(tab, "seating", own=0)
        shown = []
        for versions in ([(1, "old"), (1, "new")], [(0, "late"), (1, "newer")]):
            for number, view in versions:
                server.show({"slot": 0, "number": number, "view": view}, time.monotonic() + 0.01)
            shown.append((await heard(tab, "frame"))["view"])
        assert shown == ["new", "newer"]

    serve(test)


def yaws(cut):
    return [round(action.yaw, 2) for action in cut[0]]


def test_a_key_counts_from_the_first_frame_that_can_be_replaced_and_a_tap_counts_once():
    hands = Hands(4, 17.5, (0, 10))
    hands.next_block(0)
    hands.update([], (0, 0.5), (0, 0), 5.0)
    assert hands.revision(1, 0) is None
    for held in (["back", "forward"], ["forward"]):
        hands.update(held, (0, 0), (0, 0), 10.0 * len(held))
    cut, stamp = hands.revision(1, 0)
    assert ([action.buttons for action in cut], stamp) == ([[], ["back", "forward"], ["forward"], ["forward"]], 20.0)
    assert hands.revision(1, 0) is None
    assert [action.buttons for action in hands.next_block(0)[0]] == [["forward"]] * 4


def test_a_turn_comes_early_in_a_long_block_and_what_does_not_fit_is_carried():
    hands = Hands(16, 16, (20, 20 / 1.45))
    hands.next_block(0)
    hands.update([], (0, 10), (0, 0), 0)
    assert yaws(hands.revision(3, 0)) == [0] * 3 + [5, 5] + [0] * 11
    hands.update([], (0, 50), (0, 0), 0)
    assert yaws(hands.revision(14, 0))[14:] == [13.79] * 2
    assert yaws(hands.next_block(0))[:3] == [6.21, 6.21, 0]
    assert hands.totals[-1, 1] == pytest.approx(50)


def test_a_steady_turn_needs_no_refresh():
    hands = Hands(4, 17.5, (0, 10))
    hands.update([], (0, 0), (0, 70), 0)
    shown_at = time.monotonic() + 1 / 17.5
    assert yaws(hands.next_block(shown_at)) == pytest.approx([4] * 4, abs=1)
    assert hands.revision(2, shown_at + 2 / 17.5) is None


def test_only_the_generator_is_told_of_the_yaw_gain():
    usual = Controls(None, None, np.zeros(1, int), None, np.ones(2))
    controls, ticks = actions.encode(COUNTER_STRIKE, [actions.Action(yaw=10, pitch=4)] * 4, usual, 4, yaw_gain=1.45)
    np.testing.assert_array_equal(controls.turns[0, 0], encode_turn(np.array([4, 14.5])))
    np.testing.assert_allclose(5 * ticks.turn.sum((0, 1)), (16, 40), rtol=1e-6)


def test_a_plan_holds_keys_for_their_frames_and_turns_no_faster_than_allowed():
    actions = BlockPlan({"forward": 6, "turn_left": 16}, yaw=32.0, pitch=30.0).actions(DOOM, 16, max_yaw=9, max_pitch=0)
    assert [list(action.buttons) for action in actions] == [["forward"]] * 6 + [[]] * 10
    assert {(action.yaw, action.pitch) for action in actions} == {(2, 0)}


def test_a_bot_turns_to_the_only_player_who_is_there():
    states = states_of([[0, 0, 0, 0, 0, 1], [200, 200, 0, 0, 0, 1], [0, -9, -1e5, 0, 0, 1], [0, -9, 0, 0, 0, 0]])
    plan = Bot(DOOM, 0, np.array([2, 2, 3, 3])).act(states, 16)
    assert plan.yaw == pytest.approx(45)
    assert plan.frames_down["forward"]


def test_a_bot_fires_in_bursts_at_an_enemy_but_not_at_a_teammate_or_through_a_pillar():
    floor = jax.device_put(take(shipped_model().state_model.floors, 0))
    x, y = next(iter(arena.PILLARS))

    def firing(teams, x, y):
        bot = Bot(DEATHMATCH, 0, np.array(teams), floor)
        states = states_of([[x - 90, y, 0, 0, 0, 1], [x + 90, y, 0, 0, 0, 1]])
        return np.mean([bot.act(states, 4).frames_down.get("attack", 0) > 0 for _ in range(50)])

    assert 0.3 < firing([2, 3], 0, 0) < 0.7
    assert firing([2, 2], 0, 0) == firing([2, 3], x, y) == 0


def test_a_bot_holds_its_fire_at_one_who_has_just_respawned():
    bot = Bot(DEATHMATCH, 0, np.array([2, 3]))
    plans = [bot.act(states_of([[0, 0, 0, 0, 0, 1], [130, 0, 0, 0, 0, block > 0]]), 4) for block in range(30)]
    first_shot = next(block for block, plan in enumerate(plans) if plan.frames_down.get("attack"))
    assert 2.5 <= first_shot * 4 / DEATHMATCH.fps < 4


def test_the_first_two_seats_are_opponents_who_see_each_other():
    game_round = shipped_round()
    first, second, *_ = opening.seat_order(game_round)
    segment = game_round.segment(opening.best_moment(game_round, SHIPPED_CLOCK), 1, SHIPPED_CLOCK)
    assert game_round.ticks[first].team != game_round.ticks[second].team
    assert game_round.visible(first, segment)[0, second]
    assert game_round.visible(second, segment)[0, first]
