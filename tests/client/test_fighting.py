"""Tallies over a bad network, and fights of the shipped model, whose players shoot here by walking forward."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from tests.network import session as network_session
from tests.small import SHIPPED_CLOCK, shipped_model
from wc_jax import Action, InputError, Start
from wc_jax.api.actions import ActionEncoder
from wc_jax.api.starts import first_frame
from wc_jax.client import fighting
from wc_jax.evaluation.pictures import frame_error, psnr
from wc_jax.game import DOOM
from wc_jax.game.combat import NOBODY, Hitscan
from wc_jax.net.peer import Peer
from wc_jax.world import tally
from wc_jax.world.frames import PlayerInfo, stack

RULE = Hitscan(button="forward", health=100, damage=5, frames_dead=12, round_seconds=40)
TEAMS = np.array([2, 2, 3, 3])
ROUND = SHIPPED_CLOCK.blocks(RULE.round_seconds)


@functools.partial(jax.jit, static_argnums=0)
def hear(rule, fight, slot, block, heard):
    spec = SimpleNamespace(game=dataclasses.replace(DOOM, combat=rule), clock=SHIPPED_CLOCK)
    return fighting.hear(
        spec, SimpleNamespace(info=PlayerInfo(slot, jax.numpy.array(TEAMS), 0), blocks=block), fight, heard
    )


with_hits = jax.jit(fighting.with_hits)


def new_fight():
    return fighting.start(SimpleNamespace(game=DOOM, clock=SHIPPED_CLOCK), None, None)


def battle(rule, blocks, *, loss, restarts, seed=0):
    """Four peers hit random enemies. Returns their last fights, the hits [shooter, victim] and the deaths.

    A message takes up to three blocks. `restarts` has the block at which a peer loses all, and is away for ten more.
    """
    rng = np.random.default_rng(seed)
    fights = [new_fight() for _ in TEAMS]
    inboxes = [{} for _ in TEAMS]
    on_the_way = []
    hits = np.zeros((4, 4), int)
    deaths = np.zeros((4, 4), int)
    for block in range(blocks):
        for due, sender, receiver, sent in on_the_way:
            if due == block and sent.block > inboxes[receiver].get(sender, tally.Tally.blank(4)).block:
                inboxes[receiver][sender] = sent
        for slot, inbox in enumerate(inboxes):
            since = block - restarts.get(slot, -99)
            if 0 <= since < 10:
                fights[slot] = new_fight()
                inbox.clear()
                continue
            tallies = stack(inbox.get(other, tally.Tally.blank(4)) for other in range(4))
            before = fights[slot].own
            heard = fighting.Heard(tallies, np.isin(range(4), list(inbox)))
            fight = jax.device_get(hear(rule, fights[slot], slot, block, heard))
            if before.alive and not fight.own.alive:
                deaths[np.argmax(fight.own.deaths - before.deaths), slot] += 1
            targets = (TEAMS[slot] != TEAMS) & fight.heard.present & fight.heard.tallies.alive & fight.own.alive
            is_leaving = any(-8 <= block - at < 0 for at in restarts.values())  # What is unsent at a crash is lost.
            fires = targets.any() and tally.fighting_blocks(rule, SHIPPED_CLOCK, block) > 0 and not is_leaving
            victims = rng.choice([NOBODY, *np.flatnonzero(targets)], 4) if fires else np.full(4, NOBODY)
            np.add.at(hits[slot], victims[victims != NOBODY], 1)
            fights[slot] = jax.device_get(with_hits(fight, victims))
            for receiver in np.flatnonzero(rng.random(4) >= loss):
                on_the_way.append((block + rng.integers(1, 4), slot, receiver, fights[slot].own))
    return fights, hits, deaths


@pytest.mark.parametrize("restarts", [{}, {0: 40, 1: 90}])
def test_every_hit_counts_once_through_delay_and_loss_and_a_shooter_that_starts_again(restarts):
    fights, hits, _ = battle(dataclasses.replace(RULE, health=10**6), ROUND, loss=0.3, restarts=restarts)
    assert hits[:2, 2:].min() > 100
    np.testing.assert_array_equal([fight.own.wounds for fight in fights[2:]], hits.T[2:])


@pytest.mark.parametrize("seed", range(3))
def test_all_peers_end_a_round_with_the_true_score_though_some_have_started_again(seed):
    fights, _, deaths = battle(RULE, ROUND, loss=0.3, restarts={0: 40, 3: 90}, seed=seed)
    assert deaths.sum() > 20
    for fight in fights:
        np.testing.assert_array_equal(tally.kills(*fight.heard), deaths)


def test_a_new_round_has_everyone_respawn_without_a_score():
    for fight in battle(RULE, ROUND + 1, loss=0.3, restarts={})[0]:
        assert fight.respawned
        assert fight.own.health(RULE) == 100
        assert not tally.kills(*fight.heard).any()


def test_a_peer_can_hurt_no_faster_than_its_weapon_and_no_teammate_and_cannot_award_itself_kills():
    fight = new_fight()
    health = []
    for block in range(5):
        claim = tally.Tally.blank(4).replace(block=block, hits=np.full(4, 1000), kills=np.full(4, block))
        fight = hear(RULE, fight, 0, block, fighting.Heard(stack([claim] * 4), np.array([False, True, True, False])))
        health.append(fight.own.health(RULE))
    assert health == [80, 60, 40, 20, 0]
    np.testing.assert_array_equal(tally.kills(*jax.device_get(fight.heard))[:, 0], [0, 0, 1, 0])


@functools.cache
def fighters():
    return shipped_model().for_game(dataclasses.replace(DOOM, combat=RULE))


def face_to_face(x=70):
    picture = shipped_model().starts(1)[0].frame
    return [Start(picture, (-x, 0, 0, 0, 0), 2), Start(picture, (x, 0, 0, 180, 0), 3)]


DUEL = [[Action(["forward"]), Action(["move_left"] * (5 <= block < 8), yaw=10)] for block in range(10)]


@pytest.mark.slow
def test_a_player_is_shot_lies_still_and_respawns_as_it_began():
    session = fighters().session(starts=face_to_face())
    steps = [session.step(actions) for actions in DUEL]
    assert [step.health.tolist() for step in steps[:9]] == [[100, x] for x in (100, 80, 60, 40, 20, 0, 0, 0, 100)]
    assert [step.hits[0, 0] for step in steps[:9]] == [1] * 5 + [NOBODY] * 3 + [NOBODY]
    assert all((step.hits[1] == NOBODY).all() for step in steps)
    assert [bool(step.states.alive[:, 1].all()) for step in steps] == [True] * 5 + [False] * 3 + [True] * 2
    np.testing.assert_array_equal(steps[-1].deaths, [[0, 0], [1, 0]])
    np.testing.assert_allclose(steps[7].poses[1, -1], steps[4].poses[1, -1], atol=1e-3)
    np.testing.assert_allclose(steps[8].poses[1], steps[0].poses[1], atol=1e-3)
    assert steps[7].poses[0, -1, 0] > 70  # It has walked over the corpse.
    assert psnr(frame_error(steps[8].frames[1], steps[0].frames[1])).mean() > 22
    assert session._state.context.kept.tolist() == [10, 2]


@pytest.mark.slow
@pytest.mark.parametrize("x", [28, 100, 160])
def test_players_who_run_at_each_other_stop_a_body_apart(x):
    session = fighters().session(starts=[dataclasses.replace(start, team=2) for start in face_to_face(x)])
    poses = np.concatenate([session.step([Action(["forward"])] * 2).poses for _ in range(8)], 1)
    gaps = poses[1, :, 0] - poses[0, :, 0]
    assert gaps.min() >= 32
    assert gaps[-1] < 34


@pytest.mark.slow
def test_peers_fight_as_a_session_does_and_only_a_blocks_last_version_hits():
    model = fighters()
    session = model.session(starts=face_to_face())
    steps = [session.step(actions) for actions in DUEL]
    start = first_frame(model.game, model.clock, model.autoencoder, face_to_face(), map_name="arena")
    config, keys = network_session(2, mode="lockstep")
    client, weights = model.client(players=2)
    peers = [Peer(config, client, weights, start.only(n), keys=keys[n], latent_space="ab" * 32) for n in range(2)]

    def play(peer):
        encode = ActionEncoder(client.spec.game, start.only(peer.slot))
        for actions in DUEL:
            block = peer.open(peer.wait(), encode([actions[peer.slot]]))
            block.draft()
            block.draft(encode([Action(["forward"])]))
            block.draft(encode([actions[peer.slot]]))
            yield block.commit()

    with peers[0].exchange.links.open(), peers[1].exchange.links.open(), ThreadPoolExecutor(2) as threads:
        played = list(threads.map(list, map(play, peers)))
    for slot, blocks in enumerate(played):
        assert [block.heard.tallies.health(RULE)[slot] for block in blocks] == [step.health[slot] for step in steps]
        np.testing.assert_array_equal(tally.kills(*blocks[-1].heard), [[0, 1], [0, 0]])


def test_a_fight_needs_walls():
    with pytest.raises(InputError, match="knows of no walls"):
        dataclasses.replace(fighters(), tracking="plain").client()
