import numpy as np
import pytest

from tests import runs
from tests.small import windows
from wc_jax.training.feeding.sampling import standing_still
from wc_jax.training.runs.verdict import conclusion

PARENT = {"val_frechet": 20.0, "val_paired": 0.6, "val_f1": 0.9, "val_drift": 3.0, "val_psnr": 25.0}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "neither better nor worse"),
        ({"val_frechet": 12.0, "val_psnr": 23.0}, "is better"),
        ({"val_frechet": 25.0, "val_psnr": 27.0}, "WORSE than its parent. See: Fréchet distance."),
        ({"val_frechet": 12.0, "val_f1": 0.8}, "WORSE than its parent. See: F1."),
        ({"val_frechet": 12.0, "val_paired": 0.7, "val_drift": 9.0}, "See: Paired distance, Drift."),
        ({"val_frechet": np.nan}, "WORSE"),
    ],
)
def test_a_student_is_better_only_if_it_is_worse_in_nothing(changes, words):
    assert words in conclusion(PARENT | changes, PARENT)


@pytest.mark.slow
def test_the_default_run_of_doom_ends_better_than_it_began(train, tmp_path):
    """A critic that does not learn stays the teacher, and then the student has no gradient and the distance stays."""
    run = tmp_path / "run"
    train(4, run, "doom")
    assert "WORSE" not in (run / "verdict.txt").read_text("utf-8")
    distances = [row["val_frechet"] for row in runs.logged(run) if "val_frechet" in row]
    assert distances[-1] < 0.97 * distances[0]


def test_in_a_still_window_nobody_moves_or_presses_anything():
    batch = windows(5)
    frames = standing_still(batch, 13).frames
    assert batch.frames.controls.buttons.any()
    assert (frames.cameras == batch.frames.cameras[:, :1]).all()
    assert frames.cameras.shape[1] == 13
    assert not any(x.any() for x in (frames.controls.buttons, frames.controls.turns, frames.players.ticks.turn))
