"""What a script's run logs, keeps and refuses, on very small models."""

import dataclasses
import json
import runpy
import shutil
import types

import chex
import jax
import numpy as np
import pytest
from PIL import Image

from tests import runs
from tests.paper import CONFIGS
from tests.small import SHIPPED_CLOCK, random_params, small_spec
from wc_jax.cli.main import main
from wc_jax.system import video
from wc_jax.training.objectives import losses
from wc_jax.weights import bundle

SMALL = runs.SMALL | {"frames": 5, "optimizer.warmup_steps": 0}
UNSEEN = {"validate_every": 0, "sample_every": 0}
ORPHAN = {"init": "", "teacher": "", "data": "synthetic"}


@pytest.mark.slow
def test_a_run_validates_samples_logs_and_keeps_its_steps(train, training_set, tmp_path, capsys):
    run = tmp_path / "run"
    settings = SMALL | {"data": training_set, "steps": 5, "checkpoint_every": 1, "validate_every": 2, "sample_every": 5}
    train(1, run, "mini", **settings, keep_steps="(1,)")
    assert "Compiling train step ..." in capsys.readouterr().out
    log = runs.logged(run)
    assert [row["step"] for row in log if "val_loss" in row] == [0, 2, 4, 5]
    assert log[-1]["val_loss"] < log[0]["val_loss"]
    assert sorted(path.name for path in (run / "samples").iterdir()) == ["step_000000.mp4", "step_000005.mp4"]
    assert video.describe(run / "samples" / "step_000005.mp4").frames == 5

    runpy.run_path(str(CONFIGS.parent / "plot_runs.py"))["main"](run, out=tmp_path / "curves.png")
    assert Image.open(tmp_path / "curves.png").height > 200

    shutil.rmtree(run / "model")
    shutil.rmtree(run / "checkpoints" / "5")
    record = json.loads((run / "config.json").read_text())
    for key in ("synthetic_game", "sequence", "validate_every", "val_batches", "wandb"):  # Version 1 began without.
        del record[key]
    (run / "config.json").write_text(json.dumps(record))
    del settings["steps"]  # The run's own record has them, whatever its config file says now.
    train(1, run, "mini", **settings | {"sample_every": 0})
    said = capsys.readouterr().out
    assert "steps is 5, not 500" in said
    assert "Going on from checkpoint 4." in said
    assert runs.saved_steps(run) == [1, 4, 5]
    assert runs.logged(run)[-1]["val_loss"] == log[-1]["val_loss"]
    with pytest.raises(SystemExit, match="holds another run"):
        train(1, run, "tiny", data="synthetic")

    for path in run.glob("checkpoints/5/default/ocdbt.process_0/d/*"):
        path.write_bytes(path.read_bytes()[:10])
    main(["convert", str(run), "--out", str(tmp_path / "before")])
    assert "Checkpoint 5 is damaged" in capsys.readouterr().out
    chex.assert_trees_all_equal(bundle.load(tmp_path / "before").params, runs.checkpoint(run, 4)["params"])


@pytest.mark.slow
def test_a_run_on_synthetic_data_saves_by_the_clock_and_stops_at_once_without_room_for_that(
    train, tmp_path, monkeypatch
):
    settings = SMALL | UNSEEN | {"data": "synthetic", "steps": 5, "checkpoint_every": 0, "log_every": 2}
    with monkeypatch.context() as machine:
        machine.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=100_000))
        with pytest.raises(SystemExit, match=r"its disk has 0\.0 GB free"):
            train(1, tmp_path / "run", "mini", **settings)
    monkeypatch.setattr("wc_jax.training.runs.run._SAVE_SECONDS", 0)
    train(1, tmp_path / "run", "mini", **settings)
    assert [row["step"] for row in runs.logged(tmp_path / "run") if "save_seconds" in row] == [2, 4, 5]


@pytest.mark.slow
def test_weights_and_biases_gets_the_log_offline(tmp_path):
    pytest.importorskip("wandb")
    command = runs.stage(1, "mini", tmp_path / "run", **SMALL, data="synthetic", steps=2, sample_every=0, wandb="mine")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    runs.finish(runs.start([command], tmp_path / "log", **offline), tmp_path / "log")
    (record,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    for row in runs.logged(tmp_path / "run"):
        assert all(repr(row[key]).encode() in record.read_bytes() for key in row if key.endswith("loss"))


@pytest.mark.slow
def test_a_teacher_whose_output_is_not_finite_stops_even_a_short_run(train, tmp_path):
    shipped = bundle.load("shipped:stage2s")
    spec = dataclasses.replace(
        small_spec(2, SHIPPED_CLOCK, generator={"layers": 1}), latent_shape=shipped.spec.latent_shape
    )
    params = random_params(spec)
    overflowing = params | {"head": jax.tree.map(lambda x: np.full_like(x, 3e38), params["head"])}
    for name, weights in ("teacher", overflowing), ("critic", params):
        bundle.save(tmp_path / name, dataclasses.replace(shipped, spec=spec, params=weights))
    models = {"init": ""} | {name: tmp_path / name for name in ("teacher", "critic")}
    with pytest.raises(SystemExit, match=r"generator_\w+ was never finite"):
        train(
            4, tmp_path / "run", "mini", **SMALL, **UNSEEN, **models, data="synthetic", synthetic_game="doom", steps=3
        )
    assert not (tmp_path / "run" / "model").exists()


@pytest.mark.slow
def test_a_healthy_critic_does_not_hide_a_student_whose_gradient_is_not_finite(train, tmp_path, monkeypatch):
    monkeypatch.setattr(losses, "dmd_gradient", lambda schedule, teacher, critic, sample, _: np.inf * sample)
    with pytest.raises(SystemExit, match=r"generator_\w+ has stopped being finite by step 19;"):  # Its tenth update.
        train(4, tmp_path / "run", "mini", **SMALL | UNSEEN | ORPHAN, synthetic_game="doom", steps=100)
    assert all(np.isfinite(row["critic_loss"]) for row in runs.logged(tmp_path / "run"))


@pytest.mark.slow
def test_the_fast_recipe_trains_with_a_carried_cache_and_its_bundle_says_so(train, tmp_path):
    settings = {"steps": 4, "generator_every": 1, "frames": 9, "lead_frames": 8}
    train(4, tmp_path / "run", "mini_fast", **SMALL | UNSEEN | ORPHAN | settings)
    norms = [row["generator_grad_norm"] for row in runs.logged(tmp_path / "run") if "generator_grad_norm" in row]
    assert np.isfinite(norms).all()
    assert max(norms) > 0
    spec = bundle.load(tmp_path / "run" / "model").spec
    assert (spec.sampling.prefill_every, spec.denoising_steps) == (4, 1)
