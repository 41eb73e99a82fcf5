"""The environments for agents, on the shipped model and in the real game."""

import contextlib
import dataclasses
import os
import pickle

import chex
import jax
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.utils.env_checker import check_env
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from pettingzoo.test import parallel_api_test, parallel_seed_test

import wc_jax
from data_pipeline.doom import isolation
from data_pipeline.doom.env import DoomEnv
from tests.api.test_session import face_to_face
from tests.client.test_fighting import fighters
from tests.small import assert_close, shipped_model
from wc_jax import Action, InputError
from wc_jax.env import Situation, tasks
from wc_jax.evaluation.pictures import frame_error, psnr
from wc_jax.world.frames import take

needs_engine = pytest.mark.skipif(not isolation.available(), reason="the engine would open a port on every interface")


def test_the_environment_passes_pettingzoos_tests():
    parallel_api_test(wc_jax.env.parallel_env(model="doom", players=2), num_cycles=3)
    parallel_seed_test(lambda: wc_jax.env.parallel_env(shipped_model(), max_cycles=2), num_cycles=2)


def test_the_environment_is_a_session_with_rewards():
    env = wc_jax.env.parallel_env(
        shipped_model(), starts=face_to_face(), reward=lambda step: step.poses[:, -1, 1], max_cycles=1
    )
    observations, _ = env.reset(seed=5)
    assert env.observation_space("player_0").contains(observations["player_0"])
    start, picture = env.session.snapshot(), env.render()
    left = {"buttons": [0, 0, 1, 0], "turn": [10, 0]}
    observations, rewards, _, truncations, infos = env.step({"player_0": left, "player_1": Action()})
    want = shipped_model().session(starts=face_to_face(), seed=5).step([Action(["move_left"], yaw=10), Action()])
    np.testing.assert_array_equal(observations["player_1"]["frames"], want.frames[1])
    np.testing.assert_array_equal(infos["player_1"]["depth"], want.depth[1])
    assert list(rewards.values()) == want.poses[:, -1, 1].tolist()
    assert env.observation_space("player_0").contains(observations["player_0"])
    assert (list(truncations.values()), env.agents, env.render().shape) == ([True, True], [], (120, 320, 3))

    env.session.restore(start)
    np.testing.assert_array_equal(env.render(), picture)
    chex.assert_trees_all_equal(env.step({"player_0": left, "player_1": Action()})[0], observations)


def test_an_episode_may_begin_in_another_round():
    env = wc_jax.env.parallel_env(shipped_model(), starts=face_to_face())
    observations, _ = env.reset(options={"round": "2-arena-r01"})
    want = shipped_model().starts(2, round="2-arena-r01")[1].pose
    np.testing.assert_allclose(observations["player_1"]["pose"], want)


def holding(buttons):
    return lambda env: env.step({agent: {"buttons": buttons, "turn": [0, 0]} for agent in env.agents})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (holding([0.99, 0.01, 0.01, 0.01]), "0 or 1"),
        (holding([np.nan] * 4), "0 or 1"),
        (lambda env: wc_jax.env.parallel_env(env.model, task="deathmatch"), "has no combat rule"),
        (lambda env: wc_jax.env.make(env.model, task="win"), "choose 'aim' or 'deathmatch'"),
        (lambda env: wc_jax.env.make(env.model, starts=[]), "at least one entry"),
        (lambda env: wc_jax.env.make(env.model, starts=1).step_env(None, {}), "a dict of arrays"),
        (lambda env: env.reset(seed=-1), "seed: is -1"),
        (lambda env: env.session.restore(None), "snapshot: is None"),
        (lambda env: wc_jax.env.parallel_env(env.model, max_steps=3), "max_steps: is no option"),
    ],
)
def test_a_mistake_with_the_environment_is_refused_at_once(mistake, message):
    env = wc_jax.env.parallel_env(shipped_model(), starts=face_to_face())
    env.reset()
    with pytest.raises(InputError, match=message):
        mistake(env)


def test_other_seeds_start_elsewhere_and_a_used_environment_can_be_copied():
    env = wc_jax.env.parallel_env(shipped_model())
    poses = [env.reset(seed=seed)[0]["player_0"]["pose"].tobytes() for seed in range(4)]
    assert len(set(poses)) == 4
    assert env.session.teams.tolist() == [2, 3]
    env.step(dict.fromkeys(env.agents, Action()))
    assert pickle.loads(pickle.dumps(env)).reset(seed=2)[0]["player_0"]["pose"].tobytes() == poses[2]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_is_told_to_spawn():
    env = wc_jax.env.parallel_env(shipped_model())
    if not (child := os.fork()):
        try:
            env.reset()
        except InputError as error:
            os._exit("'spawn'" not in str(error))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_supersuits_wrappers_give_a_vector_environment():
    supersuit = pytest.importorskip("supersuit")
    env = wc_jax.env.parallel_env(shipped_model(), task="aim", max_cycles=2, last_frame=True)
    env = supersuit.frame_stack_v1(supersuit.resize_v1(supersuit.color_reduction_v0(env), 32, 24), 3)
    vector = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(env), 2, base_class="gymnasium")
    assert vector.reset(seed=0)[0].shape == (4, 24, 32, 3)
    steps = [vector.step({"buttons": np.ones((4, 4), int), "turn": np.zeros((4, 2))}) for _ in range(2)]
    assert [bool(np.all(step[3])) for step in steps] == [False, True]


def test_one_agent_passes_gymnasiums_checks_and_takes_its_wrappers():
    world = wc_jax.env.parallel_env(shipped_model(), task="aim", last_frame=True)
    check_env(wc_jax.env.SingleAgent(world), skip_render_check=True)
    env = wc_jax.env.SingleAgent(world, others=lambda picture: wc_jax.Action(yaw=10))
    env = wrappers.FrameStackObservation(wrappers.GrayscaleObservation(wrappers.TimeLimit(env, 2)), 3)
    env = wrappers.RecordEpisodeStatistics(wrappers.RenderCollection(env))
    assert env.reset(seed=0)[0].shape == (3, 120, 160)
    first = world.session.latest.poses[1, -1, 3]
    steps = [env.step(env.action_space.sample()) for _ in range(2)]
    assert [step[3] for step in steps] == [False, True]
    assert steps[1][4]["episode"]["r"] == pytest.approx(steps[0][1] + steps[1][1])
    assert (world.session.latest.poses[1, -1, 3] - first) % 360 == pytest.approx(20, abs=0.1)
    assert np.shape(env.render()) == (3, 120, 320, 3)


@pytest.mark.parametrize(("yaw", "reward"), [(0, 1), (20, np.exp(-1)), (340, np.exp(-1)), (180, 0)])
def test_aiming_counts_the_angle_to_an_enemy_and_not_to_a_friend(yaw, reward):
    poses = np.array([[0, 0, 0, yaw, 0], [100, 0, 0, 0, 0], [-100, 0, 0, 0, 0]], np.float32)
    now = Situation(poses, np.ones(3), np.array([2, 3, 2]))
    assert tasks.aim(now, now)[0][0] == pytest.approx(reward, abs=1e-4)


@pytest.mark.slow
def test_each_of_a_batch_of_worlds_on_four_devices_equals_a_session():
    model = shipped_model()
    starts = [model.random_starts(2, seed=seed) for seed in range(8)]
    env = wc_jax.env.make(model, task="aim", max_steps=3, decode=True, starts=starts)
    rng = np.random.default_rng(0)
    plans = {"buttons": rng.random((4, 3, 2, 4)) < 0.4, "turn": rng.uniform(-40, 40, (4, 3, 2, 2)) * [1, 0]}

    def episode(env, key, plan):
        def step(state, actions):
            observation, state, rewards, done, _ = env.step(jax.random.fold_in(key, 1), state, actions)
            return state, (observation, rewards, done)

        _, first = env.reset(key)
        last, results = jax.lax.scan(step, first, plan)
        return first.start, first.seed, last.steps, *results

    by_world = NamedSharding(Mesh(jax.devices(), "worlds"), PartitionSpec("worlds"))
    arguments = jax.device_put((jax.random.split(jax.random.key(0), 4), plans), by_world)
    start, seed, steps, seen, rewards, done = jax.jit(jax.vmap(episode, (None, 0, 0)))(env, *arguments)
    assert len(seen["frames"].sharding.device_set) == 4
    assert len(set(start.tolist())) > 1
    assert (done.tolist(), steps.tolist()) == ([[False, False, True]] * 4, [0] * 4)
    for world in range(4):
        twin = wc_jax.env.parallel_env(model, task="aim", starts=starts[start[world]])
        twin.reset(seed=int(seed[world]))
        for index in range(3):
            want, gains, *_ = twin.step({agent: take(plans, (world, index, n)) for n, agent in enumerate(twin.agents)})
            assert_close(rewards[world, index], np.array(list(gains.values())), 1e-3)
            frames = np.stack([own["frames"] for own in want.values()]).astype(int)
            assert (np.abs(frames - seen["frames"][world, index]).max() <= 1) == (index < 2)  # The last is a new start.


@pytest.mark.slow
@needs_engine
def test_the_real_game_starts_moves_looks_and_rewards_as_the_model_does():
    starts = shipped_model().random_starts(2, seed=1)
    envs = wc_jax.env.parallel_env(shipped_model(), task="aim"), DoomEnv(task="aim", max_cycles=3)
    with contextlib.closing(envs[1]):
        parallel_api_test(envs[1], num_cycles=3)
        for env in envs:
            env.reset(options={"starts": starts})
        for _ in range(3):
            actions = {"player_0": Action(["forward"], yaw=12), "player_1": Action()}
            (dreamt, dreamt_rewards, *_), (real, real_rewards, *_) = (env.step(actions) for env in envs)
    assert_close(dreamt_rewards, real_rewards, 0.05)
    for agent in real:
        np.testing.assert_allclose(real[agent]["pose"], dreamt[agent]["pose"], atol=3)
        assert psnr(frame_error(real[agent]["frames"], dreamt[agent]["frames"])).mean() > 19


@pytest.mark.slow
@needs_engine
def test_a_deathmatch_ends_with_the_same_rewards_in_both_worlds():
    with contextlib.closing(DoomEnv(task="deathmatch")) as real:
        for env, fire in (
            (real, "attack"),
            (real, "attack"),
            (wc_jax.env.parallel_env(fighters(), task="deathmatch"), "forward"),
        ):
            env.reset(options={"starts": face_to_face()})
            gains = []
            while env.agents:
                _, rewards, terminations, *_ = env.step({"player_0": Action([fire]), "player_1": Action()})
                gains.append(list(rewards.values()))
            assert all(terminations.values())
            assert_close(np.sum(gains, 0), np.array([1, -1]))


@pytest.mark.slow
def test_a_world_with_opening_blocks_and_a_carried_cache_equals_a_session():
    doom = shipped_model()
    spec = doom.spec.sampled(opening_blocks=1, prefill_every=4)
    model = dataclasses.replace(doom, bundle=dataclasses.replace(doom.bundle, spec=spec))
    env = wc_jax.env.make(model, players=1, starts=[face_to_face()[:1]], scene="off")
    _, state = jax.jit(env.reset)(jax.random.key(0))
    session = model.session(starts=face_to_face()[:1], seed=int(state.seed), scene="off")
    step = jax.jit(env.step_env)
    for _ in range(3):
        observation, state, *_ = step(state, {"buttons": np.eye(1, 4, dtype=bool), "turn": np.array([[10.0, 0]])})
        assert_close(observation["latents"], session.step([Action(["forward"], yaw=10)]).latents, 1e-3)
