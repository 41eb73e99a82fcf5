import numpy as np
import pytest

from wc_jax.evaluation import scores
from wc_jax.evaluation.detector import Counts, count_players
from wc_jax.game import DOOM


@pytest.mark.parametrize(
    ("colour", "left", "rendered", "unmatched"),
    [((150, 20, 20), 29, 1, 0), ((40, 140, 40), 29, 0, 1), ((150, 20, 20), 5, 0, 1), ((90, 90, 90), 29, 0, 0)],
    ids=["right", "wrong team", "wrong place", "absent"],
)
def test_a_player_counts_only_in_its_colour_and_place(colour, left, rendered, unmatched):
    states, share, video = np.zeros((1, 4, 6)), np.array([[0, 0, 0.05, 0]]), np.full((1, 48, 64, 3), 90, np.uint8)
    states[0, 2, 0] = 100
    video[0, 22:34, left : left + 6] = colour
    counts = count_players(DOOM, video, states, np.array([2, 2, 3, 3]), 0, share)
    assert (counts.scored[0], counts.rendered[0], counts.unmatched[0]) == (1, rendered, unmatched)


def test_each_second_is_scored_on_its_own_frames():
    errors = np.where(np.arange(176) < 157.5, 1e-2, 1e-3)[None]
    summary = scores.summarise([scores.Scored(errors, Counts(*np.zeros((4, 1, 176))))], DOOM.fps)
    assert [row["value"] for row in summary["psnr_by_second"]] == pytest.approx([20] * 9 + [30])
    assert summary["rendered"] is None


def test_an_interval_has_the_width_that_theory_gives():
    values = np.random.default_rng(0).normal(5, 1, 400)
    interval = scores.ratio([(value, 1) for value in values])
    assert interval["high"] - interval["low"] == pytest.approx(2 * 1.96 / 20, rel=0.15)
    assert interval["low"] < interval["value"] < interval["high"]


def test_a_paired_difference_cancels_what_the_stretches_share():
    values = np.random.default_rng(0).normal(5, 1, 20)
    gap = scores.difference([(value + 0.1, 1) for value in values], [(value, 1) for value in values])
    assert list(gap.values()) == pytest.approx([0.1] * 3)
