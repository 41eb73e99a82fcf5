import numpy as np
import pytest

from tests.small import CLOCK, shipped_round, states_of
from wc_jax.evaluation import intervals, scores
from wc_jax.evaluation.detector import Counts, count_players
from wc_jax.evaluation.scores import f1_terms
from wc_jax.game import DOOM
from wc_jax.world.frames import stack


@pytest.mark.parametrize(
    ("colour", "left", "rendered", "unmatched"),
    [((150, 20, 20), 29, 1, 0), ((40, 140, 40), 29, 0, 1), ((150, 20, 20), 5, 0, 1), ((90, 90, 90), 29, 0, 0)],
    ids=["right", "wrong team", "wrong place", "absent"],
)
def test_a_player_counts_only_in_its_colour_and_place(colour, left, rendered, unmatched):
    states = np.tile([0, 0, 0, 0, 0, 1], (1, 4, 1))
    share = np.array([[0, 0, 0.05, 0]])
    video = np.full((1, 48, 64, 3), 90, np.uint8)
    states[0, 2, 0] = 100
    video[0, 22:34, left : left + 6] = colour
    for zoom in (1, 3):
        counts = count_players(
            DOOM,
            video.repeat(zoom, 1).repeat(zoom, 2),
            states_of(states),
            teams=np.array([2, 2, 3, 3]),
            slot=0,
            share=share,
        )
        assert (counts.scored.sum(), counts.rendered.sum(), counts.unmatched[0]) == (1, rendered, unmatched)


@pytest.mark.parametrize(("left", "blobs"), [(29, 0), (5, 1)], ids=["on it", "elsewhere"])
def test_a_dead_player_is_not_scored_and_its_colour_is_no_false_detection(left, blobs):
    states = states_of([[[0, 0, 0, 0, 0, 1], [100, 0, 0, 0, 0, 0]]])
    video = np.full((1, 48, 64, 3), 90, np.uint8)
    video[0, 22:34, left : left + 6] = 150, 20, 20
    counts = count_players(DOOM, video, states, teams=np.array([2, 3]), slot=0, share=np.array([[0, 0.05]]))
    assert (counts.scored.sum(), counts.blobs[0], counts.unmatched[0]) == (0, blobs, blobs)


def scored(errors, players=None):
    views, frames = errors.shape
    players = players or Counts(*np.zeros((2, views, frames, 4), bool), *np.zeros((2, views, frames), int))
    unknown = np.nan * errors
    return scores.SegmentMeasures(errors, unknown, unknown, players, np.zeros((3, frames // 4, 2)), unknown[:, ::4])


def test_each_second_and_each_side_of_30_s_is_scored_on_its_own_frames():
    summary = scores.summarise(
        [scored(np.where(np.arange(560) < 525, 1e-2, 1e-3)[None])], intervals.ByMatch([1]), DOOM.fps
    )
    assert [row["psnr"]["value"] for row in summary["by_second"]] == pytest.approx([20] * 30 + [30] * 2)
    assert [summary[f"{side}_30_s"]["psnr"]["value"] for side in ("before", "after")] == pytest.approx([20, 30])
    assert summary["rendered"] is summary["ssim"] is summary["depth_agreement"] is summary["position_error"] is None


def test_both_draw_counts_the_pairs_of_clients_that_should_show_one_player():
    should, does = np.zeros((2, 3, 4, 4), bool)
    should[:, 0, 3] = does[:2, 0, 3] = should[0, 1, 2] = does[0, 1, 2] = True
    terms = scores.by_segment([scored(np.ones((3, 4)), Counts(should, does, *np.zeros((2, 3, 4), int)))])
    assert (terms["both_draw"], terms["rendered"]) == ([(1, 3)], [(3, 4)])


def test_an_interval_has_the_width_that_theory_gives():
    values = np.random.default_rng(0).normal(5, 1, 400)
    interval = intervals.ratio([(value, 1) for value in values])
    assert interval["high"] - interval["low"] == pytest.approx(2 * 1.96 / 20, rel=0.15)
    assert interval["low"] < interval["value"] < interval["high"]


def test_a_paired_difference_cancels_what_the_stretches_share():
    values = np.random.default_rng(0).normal(5, 1, 20)
    gap = intervals.difference([(value + 0.1, 1) for value in values], [(value, 1) for value in values])
    assert list(gap.values()) == pytest.approx([0.1] * 3)


def test_segments_of_one_match_count_as_one_and_too_few_matches_get_no_interval():
    terms = [(value, 1) for value in np.random.default_rng(0).normal(size=6)]
    once = intervals.ByMatch(range(6)).ratio(terms)
    assert once["count"] == 6
    assert intervals.ByMatch([*range(6)] * 10).ratio(terms * 10) == pytest.approx(once)
    assert intervals.ByMatch([1, 1, 1, 9, 9, 9]).ratio(terms) == pytest.approx({"value": once["value"], "count": 2})


def test_coloured_noise_has_a_high_rendered_rate_and_a_low_f1():
    game_round = shipped_round()
    segment = game_round.segment(0, 9, CLOCK)
    noise = np.random.default_rng(0).integers(256, size=(33, 12, 16, 3), dtype=np.uint8).repeat(10, 1).repeat(10, 2)
    views = [
        count_players(DOOM, noise, segment.states, teams=np.array([2, 2, 3, 3]), slot=slot, share=share)
        for slot, share in enumerate(game_round.screen_share(slot, segment) for slot in range(4))
    ]
    counts = stack(views)
    assert counts.rendered.sum() > 0.5 * counts.scored.sum() > 0
    assert np.divide(*f1_terms(counts)) < 0.1
