"""All that the release of format 1 wrote still opens. tests/client/test_closed_loop.py has its shipped model."""

import json
import shutil
import subprocess

import chex
import numpy as np
import pytest

import wc_jax
from data_pipeline import prepare
from tests import runs
from wc_jax import formats
from wc_jax.cli.main import main
from wc_jax.data import dataset
from wc_jax.data.clips import MemorySearch
from wc_jax.data.dataset import TrainingSet
from wc_jax.data.recordings import Recordings
from wc_jax.errors import InputError
from wc_jax.game import DOOM
from wc_jax.weights import bundle

STAGES = {"stage2": 2, "stage3": 3, "stage4": 4, "state": "state"}


def test_every_record_is_of_todays_game(version_1):
    model = wc_jax.load(version_1 / "stage4/model", state_model=version_1 / "state/model")
    assert Recordings.open(version_1 / "recordings").game == DOOM
    assert TrainingSet.open(version_1 / "data").manifest.game == DOOM
    assert model.game == model.state_model.spec.game == DOOM


def test_another_game_gets_the_default_turns_and_a_later_version_is_refused(version_1):
    path = version_1 / "recordings/game.json"
    game = json.loads(path.read_text())
    path.write_text(json.dumps(game | {"name": "heretic"}))
    assert Recordings.open(path.parent).game.max_pitch_per_frame == 20
    path.write_text(json.dumps(game | {"format": formats.VERSION + 1}))
    with pytest.raises(InputError, match=r"game\.json: format is 4, but this release reads 1 to 3"):
        Recordings.open(path.parent)


def test_an_ablation_that_took_the_default_length_says_so(tmp_path):
    (tmp_path / "ablate.json").write_text(json.dumps({"preset": "doom", "scoring": {"stretches": 2}}))
    assert formats.read_record(tmp_path / "ablate.json", "ablation")["scoring"] == {"seconds": 10, "stretches": 2}


def test_an_unfinished_training_set_is_completed_with_the_clips_that_it_would_have_had(version_1):
    data = TrainingSet.open(version_1 / "data")
    before = list(data.split(dataset.TRAIN).clips)
    shutil.rmtree(data.root / "train-00000")
    (data.root / dataset.MANIFEST).unlink()
    encoder = prepare.Encoder("fitted at (16, 32) in 20 steps", data.autoencoder.config, make=None)
    prepare.prepare(Recordings.open(version_1 / "recordings"), data.root, encoder, MemorySearch(4, 1))
    assert len(before) == 4
    after = list(TrainingSet.open(data.root).split(dataset.TRAIN).clips)
    chex.assert_trees_all_close(after, before, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("name", ["stage4", "state"])
def test_a_checkpoint_becomes_a_bundle(version_1, name):
    main(["convert", str(version_1 / name), "--out", str(version_1 / "out")])
    if name == "state":
        assert (
            wc_jax.load(version_1 / "stage4/model", state_model=version_1 / "out").state_model.provenance["steps"] == 2
        )
    else:
        want = runs.checkpoint(version_1 / name, 2)["student"]["ema"]
        chex.assert_trees_all_equal(bundle.load(version_1 / "out").params, want)


@pytest.mark.slow
@pytest.mark.parametrize("name", STAGES)
def test_a_run_goes_on_as_it_would_have(version_1, train, monkeypatch, name):
    """Stage 2 trained on strips of windows, so its last step is on other data."""
    monkeypatch.chdir(version_1)
    workdir = version_1 / name
    want = runs.logged(workdir)[-1]
    finished = (workdir / "model").rename(version_1 / "finished")
    train(
        STAGES[name], workdir, "tiny", log_every=1, validate_every=0, **{"sample_every": 0} if name != "state" else {}
    )

    got = runs.logged(workdir)
    assert [row["step"] for row in got] == [1, 2, 3]
    assert json.loads((workdir / "config.json").read_text())["format"] == formats.VERSION
    losses = [key for key in want if key.endswith(("loss", "grad_norm"))]
    if name != "stage2":
        assert [got[-1][key] for key in losses] == pytest.approx([want[key] for key in losses], rel=2e-3)
    if name == "stage3":
        chex.assert_trees_all_close(bundle.load(workdir / "model").params, bundle.load(finished).params, atol=1e-4)


@pytest.mark.slow
def test_its_stage_3_is_distilled_by_todays_preset(version_1, train):
    parents = {"init": version_1 / "stage3/model", "teacher": version_1 / "stage2/model", "data": version_1 / "data"}
    short = {"steps": 1, "frames": 5, "validate_every": 0, "sample_every": 0, "model.generator.unroll": False}
    train(4, version_1 / "run", "doom", **parents, **short)
    before, after = (bundle.load(version_1 / name / "model") for name in ("stage3", "run"))
    assert after.spec.generator == before.spec.generator


def test_a_run_on_its_shipped_files_finds_them_in_the_history(tmp_path):
    if subprocess.run(["git", "cat-file", "-e", "1a7940e"], cwd=bundle.SHIPPED, check=False).returncode:
        pytest.skip("needs a full clone")
    (tmp_path / "config.json").write_text(json.dumps({"format": 1, "teacher": "shipped:stage2s"}))
    teacher = bundle.load(formats.read_record(tmp_path / "config.json", "run")["teacher"])
    assert teacher.digest == "1d0908ee4ed61873bc51029a1c06dca197e9afb365cc32df45ca2e4369cc0a5a"  # As such a run has it.


@pytest.mark.slow
def test_its_bundles_play_its_recordings_as_they_did(version_1, monkeypatch):
    monkeypatch.chdir(version_1)
    main(
        [
            "rollout",
            "--model=stage4/model",
            "--state-model=state/model",
            "--data=recordings",
            "--seconds=0.9",
            "--tracking=plain",
            "--out=out",
        ]
    )
    until_bodies_touch = {"latents": 4, "states": 12}  # They are boxes, and were round in version 1.
    for name, want in np.load("expected/small.npz").items():
        got = np.array([np.load(f"out/client_{slot}/{name}.npy") for slot in range(2)])
        np.testing.assert_allclose(*(x[:, : until_bodies_touch[name]] for x in (got, want)), atol=1e-3)
