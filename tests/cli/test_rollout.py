import dataclasses
import json
from pathlib import Path

import av
import jax
import numpy as np
import pytest

import wc_jax
from tests.small import SHIPPED_CLOCK, shipped_round
from wc_jax.cli import process
from wc_jax.cli.main import main
from wc_jax.errors import InputError
from wc_jax.evaluation.pictures import frame_error, psnr
from wc_jax.rollout import outputs
from wc_jax.system.video import Reader
from wc_jax.weights import bundle


def test_a_rollout_writes_each_players_view(tmp_path):
    main(
        [
            "rollout",
            "--clients",
            "2",
            "--seconds",
            "2",
            "--states",
            "recorded",
            "--scene",
            "off",
            "--out",
            str(tmp_path),
        ]
    )
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["clients"], summary["states"]) == (2, "recorded")
    with av.open(str(tmp_path / "views.mp4")) as tiled:
        assert sum(1 for _ in tiled.decode()) == 37
    recorded = np.stack([shipped_round().video(slot, (120, 160), 37) for slot in range(4)])
    for slot in range(2):
        folder = tmp_path / f"client_{slot}"
        likeness = psnr(frame_error(Reader(folder / "video.mp4").read((120, 160), 37), recorded))
        assert likeness.argmax() == slot
        assert likeness[slot] > 21
        assert np.load(folder / "latents.npy").std((1, 2, 3)).min() > 0.1
        states = shipped_round().segment(0, 37, SHIPPED_CLOCK).states[:, slot].columns()
        np.testing.assert_allclose(np.load(folder / "states.npy"), states, atol=1e-3)


def test_a_model_without_a_state_model_is_given_recorded_states(capsys):
    model = wc_jax.load("doom")
    assert model.modes(None, None) == ("predicted", "on")
    other = model.bundle.autoencoder.replace(params=jax.tree.map(np.negative, model.bundle.autoencoder.params))
    alone = dataclasses.replace(model, bundle=dataclasses.replace(model.bundle, autoencoder=other))
    assert alone.modes(None, None) == ("recorded", "off")
    assert "has no state model" in capsys.readouterr().out


def test_steps_choose_the_sampler_that_suits_the_model():
    def spec(stage, steps):
        return wc_jax.load(f"shipped:stage{stage}", steps=steps).spec

    assert spec(4, None) == spec(4, 1) == bundle.load("shipped:stage4").spec
    assert spec(4, 4).schedule.steps == (1000, 750, 500, 250)
    assert (spec(3, 3).distilled, spec(3, 3).denoising_steps) == (False, 3)
    assert (spec(3, 1).distilled, spec(3, 1).denoising_steps) == (True, 1)
    with pytest.raises(InputError, match="stage 2 takes 2 or more"):
        spec(2, 1)


def test_the_demo_never_reuses_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("wc_jax.cli.model_commands.rollout", lambda out: out.mkdir(parents=True))
    for _ in range(3):
        main(["demo"])
    assert sorted(path.name for path in Path("runs").iterdir()) == ["demo", "demo-2", "demo-3"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "shipped:stage2"], "stage 2, which is not causal"),
        (["--model", "nowhere"], "nowhere: not a bundle"),
        (["--chips", "5"], r"chips: is 5, but this host has 4 device\(s\)"),
        (["--data", "nowhere"], "nowhere: not a folder of recordings"),
        (["--round", "r7"], "has no round 'r7'; name one such as 1-arena-r01"),
        (["--state-model", "shipped:stage4"], "not a state bundle"),
        (["--states", "recorded", "--clients", "5"], "has 4 players"),
        (["--states", "recorded", "--seconds", "1000"], "--seconds: round 1-arena-r01 lasts"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(tmp_path, arguments, message):
    with pytest.raises(SystemExit, match=message) as error:
        main(["rollout", "--out", str(tmp_path / "out"), *arguments])
    assert "\n" not in error.value.code
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["demo", "rollout", "evaluate"])
def test_another_runs_folder_is_not_overwritten(tmp_path, command):
    (tmp_path / "views.mp4").write_text("mine")
    with pytest.raises(SystemExit, match="already holds other files"):
        main([command, "--out", str(tmp_path)])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_gets_one_line(tmp_path):
    path = tmp_path / "latents.npy"
    append = outputs.array_writer(path, (2, 4096))
    append(np.ones((1, 4096)))
    assert np.load(path).mean(1).tolist() == [1, 0]
    path.unlink()
    path.symlink_to("/dev/full")
    with pytest.raises(SystemExit, match="the disk is full"), process.one_line_errors():
        append(np.ones((1, 4096)))
