import numpy as np
import pytest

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


def test_in_a_still_window_nobody_moves_or_presses_anything():
    batch = windows(5)
    frames = standing_still(batch, 13).frames
    assert batch.frames.controls.buttons.any()
    assert (frames.cameras == batch.frames.cameras[:, :1]).all()
    assert frames.cameras.shape[1] == 13
    assert not any(x.any() for x in (frames.controls.buttons, frames.controls.turns, frames.players.ticks.turn))
