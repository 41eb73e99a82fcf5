"""The Python API on the shipped model, with two players throughout, so that it compiles once."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import chex
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import wc_jax
from tests.readme import EXAMPLE
from tests.small import SHIPPED_CLOCK, shipped_model, shipped_round
from wc_jax import Action, InputError, Start
from wc_jax.evaluation.pictures import frame_error, psnr
from wc_jax.world.bank import NOTHING
from wc_jax.world.field import CHANNELS
from wc_jax.world.retrieval import Choice

WALK = [Action(["forward"], yaw=30), Action()]


def face_to_face():
    """Two players who look at each other across the open middle of the arena. Their first pictures are grey."""
    grey = np.full((120, 160, 3), 90, np.uint8)
    return [Start(grey, (-70, 0, 0, 0, 0), 2), Start(grey, (70, 0, 0, 180, 0), 3)]


def test_the_readmes_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(EXAMPLE, {})
    assert "(2, 4, 120, 160, 3)" in capsys.readouterr().out


def test_a_session_starts_where_the_round_does():
    first = shipped_model().session(players=2).first
    np.testing.assert_allclose(first.poses[:, 0], shipped_round().segment(0, 1, SHIPPED_CLOCK).states[0, :2].pose())
    assert psnr(frame_error(first.frames[1], shipped_round().video(1, (120, 160), 1))) > 24


def test_each_player_does_what_its_own_action_says():
    session = shipped_model().session(starts=face_to_face())
    turn_at_the_end = [Action()] * 3 + [Action(yaw=-8)]
    step = session.step([Action(["move_left"], yaw=10), turn_at_the_end])
    assert step.poses.shape == (2, 4, 5)
    np.testing.assert_allclose(step.poses[0, :, 3], np.arange(1, 5) * 10 / 4, atol=1e-3)
    np.testing.assert_allclose(step.poses[1, :, 3] % 360, [180] * 3 + [172], atol=1e-3)
    assert step.poses[0, -1, 1] > 15
    np.testing.assert_allclose(step.poses[1, :, :2], [[70, 0]] * 4, atol=1e-3)


def test_players_who_start_from_any_picture_see_each_other_where_they_are():
    def redness(**options):
        session = shipped_model().session(starts=face_to_face(), **options)
        step = [session.step([Action()] * 2) for _ in range(2)][-1]
        red, green, _ = np.moveaxis(step.frames[:, -1, 62:80, 74:86].mean((1, 2)), -1, 0)
        return step, red - green

    step, colour = redness()
    assert colour[0] > 10 > 0 > colour[1]
    coverage = step.field[:, -1, ..., CHANNELS.index("coverage")]
    assert set(coverage.max(1).argmax(1)) <= {3, 4}
    assert coverage.max((1, 2)).min() > 0.2
    assert step.depth.shape == (2, 4, 12, 16)
    assert 200 < np.median(step.depth[:, -1, 5]) < 500
    assert step.memory.block.max() <= 0


def test_a_restored_snapshot_repeats_bit_for_bit_any_number_of_times():
    session = shipped_model().session(players=2, seed=3)
    start = session.snapshot()
    opening = [session.step(WALK) for _ in range(3)]
    saved = session.snapshot()
    ending = [session.step(WALK[::-1]) for _ in range(3)]
    assert max(step.memory.owner.max() for step in ending) >= 0
    for _ in range(2):
        session.restore(saved)
        chex.assert_trees_all_equal([vars(session.step(WALK[::-1])) for _ in range(3)], list(map(vars, ending)))
    session.restore(saved)
    assert not np.array_equal(session.step(WALK).frames, ending[0].frames)

    other = shipped_model().session(starts=face_to_face())
    other.restore(start)
    chex.assert_trees_all_equal(vars(other.step(WALK)), vars(opening[0]))
    with pytest.raises(InputError, match="another model or number of players"):
        other.restore(dataclasses.replace(start, client=shipped_model().client(players=3)[0]))
    with pytest.raises(InputError, match="another model"):
        other.restore(dataclasses.replace(start, params=wc_jax.load("shipped:stage3").bundle.params))
    other.restore(dataclasses.replace(start, params=wc_jax.load("doom").bundle.params))


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        ([Action(["jump"]), Action()], "doom has no 'jump'; choose from forward, back, move_left, move_right"),
        ([Action(yaw=200), Action()], "cannot turn 200 degrees in a block; keep it between -40 and 40"),
        ([[Action(yaw=11)] * 4, Action()], "in a video frame; keep it between -10 and 10"),
        ([Action(yaw=float("nan")), Action()], "cannot turn nan"),
        ([Action(yaw="left"), Action()], "not a number"),
        ([Action(pitch=1), Action()], "pitch: .* leave it at 0"),
        ([Action(weapon="bfg"), Action()], "doom has no 'bfg'"),
        ([[Action()] * 3, Action()], "a list of 4"),
        (["forward", "back"], "give it an Action"),
        ([Action()], "has 2 player"),
        (Action(), "has 2 player"),
    ],
)
def test_an_impossible_action_says_what_is_allowed_and_changes_nothing(actions, message):
    session = shipped_model().session(starts=face_to_face())
    with pytest.raises(InputError, match=message):
        session.step(actions)
    assert session.blocks == 0


@pytest.mark.parametrize("buttons", ["forward", {"forward": False}, None])
def test_buttons_that_are_no_list_are_refused_at_once(buttons):
    with pytest.raises(InputError, match=r"write buttons=\['forward'\]"):
        Action(buttons)


def test_buttons_may_come_from_a_generator():
    assert Action(name for name in ["forward"]) == Action(("forward",))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"frame": np.zeros((120, 160, 3))}, r"float64 \[120, 160, 3\]; pass uint8"),
        ({"frame": np.zeros((90, 160, 3), np.uint8)}, "160 x 90, which is not the shape of the model's 160 x 120"),
        ({"frame": "nowhere.png"}, "nowhere.png: cannot be read"),
        ({"frame": __file__}, "no picture"),
        ({"frame": Image.new("F", (160, 120), 0.5)}, "mode F"),
        ({"latent": np.full((6, 8, 96), np.nan)}, "not finite"),
        ({"pose": (5000, 0, 0, 0, 0)}, "its x of 5000 is off the map"),
        ({"pose": (0, 0, 90, 0, 0)}, "its z of 90 is off the map"),
        ({"pose": (0, 0, 90)}, "five numbers"),
        ({"pose": (0, 0, 0, 0, 30)}, "pitch of 30"),
        ({"team": "red"}, "no team 'red'; choose from 2, 3"),
    ],
)
def test_a_bad_start_is_refused_by_its_field(change, message):
    with pytest.raises(InputError, match=message):
        shipped_model().session(starts=[dataclasses.replace(face_to_face()[0], **change)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"players": 0}, "players: is 0; choose a whole number from 1 to 16"),
        ({"players": 3, "starts": face_to_face()}, "there are 2 starts"),
        ({"starts": face_to_face(), "map": "e1m1"}, "no map 'e1m1'; choose from arena"),
        ({"round": "r7"}, "has no round 'r7'"),
        ({"scene": False}, "scene: is False; choose from 'on'"),
        ({"seed": -1}, "seed: is -1"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, message):
    with pytest.raises(InputError, match=message):
        shipped_model().session(**options)


def test_a_frame_may_be_a_file_or_an_image_of_any_size(tmp_path):
    start = shipped_model().starts(1)[0]
    large = Image.fromarray(start.frame.repeat(3, 0).repeat(3, 1)).convert("RGBA")
    large.save(tmp_path / "frame.png")
    want = shipped_model().session(starts=[start] * 2).first.latents
    starts = [Start(frame, start.pose) for frame in (tmp_path / "frame.png", large)]
    np.testing.assert_array_equal(shipped_model().session(starts=starts).first.latents, want)


def test_a_grey_frame_of_16_bits_is_its_picture(tmp_path):
    start = shipped_model().starts(1)[0]
    grey = start.frame[..., 1]
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "frame.png")
    starts = [Start(frame, start.pose) for frame in (tmp_path / "frame.png", Image.fromarray(grey))]
    np.testing.assert_array_equal(*shipped_model().session(starts=starts).first.latents)


def test_players_beyond_the_rounds_start_at_other_places():
    starts = shipped_model().starts(16)
    assert len({tuple(start.pose) for start in starts}) == 16
    np.testing.assert_array_equal(starts[1].pose, shipped_model().starts(2)[1].pose)


@pytest.mark.slow
def test_a_rule_of_your_own_chooses_the_memory():
    def the_other_players_first_block(game, bank, query):
        block = jnp.where((bank.entries.block[1] == 0).any(), 0, NOTHING)
        return Choice(jnp.full(4, jnp.where(block == NOTHING, NOTHING, 1)), jnp.full(4, block), jnp.arange(4))

    session = shipped_model().session(players=2, scene=the_other_players_first_block)
    memories = [session.step(WALK).memory for _ in range(3)]
    assert [(*memory.owner, *memory.block) for memory in memories] == [(-1,) * 4, (1, 1, 0, 0), (1, 1, 0, 0)]


def test_an_interrupted_step_says_to_restore_and_two_threads_take_turns(monkeypatch):
    session = shipped_model().session(players=2)
    saved = session.snapshot()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("wc_jax.client.decoding.Decoder.dispatch", mock.Mock(side_effect=KeyboardInterrupt))
        session.step(WALK)
    for call in (lambda: session.step(WALK), session.snapshot):
        with pytest.raises(InputError, match="restore a snapshot"):
            call()
    session.restore(saved)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(session.step, [WALK] * 4))
    together = session.latest
    session.restore(saved)
    np.testing.assert_array_equal([session.step(WALK) for _ in range(4)][-1].frames, together.frames)
