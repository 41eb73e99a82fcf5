import json

import numpy as np
import pytest

import wc_jax
from tests.runs import SMALL
from tests.small import shipped_round
from wc_jax.cli.main import main
from wc_jax.data import dataset, loader


@pytest.mark.slow
def test_a_model_with_two_frames_to_a_latent_and_blocks_of_one_goes_from_recordings_to_scores(train, tmp_path):
    data = tmp_path / "data"
    options = "--fit-autoencoder 5 --size 24 32 --video-per-latent 2 --block 1 --recent 2"
    main(["prepare", "shipped:rounds", *options.split(), "--out", str(data)])
    training_set = dataset.TrainingSet.open(data)
    clip = training_set.split(dataset.HELD_OUT).clips[0]
    window = loader.cut_window(clip, first=7, start=8, frames=3).frames
    video = shipped_round().video(int(clip.info.slot), (24, 32), 5, start=14)
    np.testing.assert_allclose(window.latents, training_set.autoencoder.encode(video), rtol=2e-3, atol=1e-3)

    common = {"data": data, "steps": 2, "validate_every": 0}
    settings = {"model.generator.frames_per_block": 1, "model.sampling.recent": 2, "frames": 3, "sample_every": 0}
    settings |= {"init": "", "memory.recent": 2, "memory.share": 1.0}
    train(3, tmp_path / "stage3", "mini", **SMALL | common | settings)
    train("state", tmp_path / "state", "tiny", **common)
    names = ["--model", str(tmp_path / "stage3" / "model"), "--state-model", str(tmp_path / "state" / "model")]
    main(["evaluate", *names, "--seconds=1", "--stretches=1", "--states=predicted", "--out", str(tmp_path / "scores")])
    metrics = json.loads((tmp_path / "scores" / "metrics.json").read_text())
    assert metrics["baselines"]["autoencoded"]["psnr"]["value"] > 25
    assert metrics["extrapolation_error_at_end"]["value"] < 32

    session = wc_jax.load(names[1], state_model=names[3]).session(4)
    step = session.step([[wc_jax.Action(yaw=3), wc_jax.Action(yaw=-1)]] + [wc_jax.Action()] * 3)
    assert step.frames.shape == (4, 2, 24, 32, 3)
    assert step.poses[0, :, 3] - session.first.poses[0, 0, 3] == pytest.approx([3, 2], abs=1e-3)
