import numpy as np
import pytest

from tests.small import SHIPPED_CLOCK, shipped_round
from wc_jax.errors import InputError
from wc_jax.evaluation import matching, pretrained
from wc_jax.game import DOOM


def test_frames_of_one_place_match_and_give_the_rotation_between_them_and_others_do_not():
    frames = shipped_round().video(0, (120, 160), 401)
    cameras = np.asarray(shipped_round().segment(0, 401, SHIPPED_CLOCK).states[:, 0].camera(DOOM))

    def scores(gap):
        pairs = (np.array([first, first + gap]) for first in range(0, 200, 10))
        return np.array([matching.score_pair(DOOM, matching.sift, frames[pair], cameras[pair]) for pair in pairs])

    near = scores(3)
    assert (near[:, :2].mean(0) > 2 * scores(200)[:, :2].mean(0)).all()
    assert np.nanmedian(near[:, 2]) < 3
    blank = matching.score_pair(DOOM, matching.sift, 0 * frames[:2], cameras[:2])
    np.testing.assert_equal(tuple(blank), (0, 0, np.nan))


@pytest.mark.slow
def test_loftr_takes_plain_weights_and_nothing_else(tmp_path):
    torch = pytest.importorskip("torch")
    weights = pytest.importorskip("kornia").feature.LoFTR(pretrained=None).state_dict()
    torch.save({"state_dict": weights}, tmp_path / "plain.ckpt")
    torch.save({"state_dict": weights, "code": InputError}, tmp_path / "code.ckpt")
    frame = shipped_round().video(0, (48, 64), 1)[0, ..., 1]
    ours, theirs = pretrained.Loftr(str(tmp_path / "plain.ckpt"))(frame, frame)
    np.testing.assert_allclose(ours, theirs, atol=4)
    with pytest.raises(InputError, match="does not hold plain LoFTR weights"):
        pretrained.Loftr(str(tmp_path / "code.ckpt"))
