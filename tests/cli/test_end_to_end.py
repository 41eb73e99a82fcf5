"""The documented commands, as processes of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

from data_pipeline.doom import isolation
from tests.readme import EXAMPLE
from wc_jax.weights import bundle

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def run(*command, cwd=ROOT, **environment):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def log(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.skipif(not (ROOT / ".venv" / "installed").exists(), reason="needs ./run.sh setup")
def test_train_tiny_goes_through_every_stage_to_a_video(tmp_path):
    """It records its matches too, unless the engine would have to open a port on every interface."""
    given = [] if isolation.available() else ["--data", bundle.locate(bundle.ROUNDS)]
    run("./run.sh", "train", "tiny", *given, WC_JAX_RUNS=str(tmp_path))
    (out,) = tmp_path.iterdir()
    assert log(out / "stage1")[-1]["val_loss"] < 0.8 * log(out / "stage1")[0]["val_loss"]
    assert all(list((out / f"stage{stage}" / "samples").glob("*.mp4")) for stage in (2, 4))
    assert all(list((out / f"stage{stage}" / "tensorboard").iterdir()) for stage in range(1, 5))
    assert {"val_frechet", "val_paired", "val_f1", "val_drift"} <= log(out / "stage4")[-1].keys()
    assert "than its parent" in (out / "stage4" / "verdict.txt").read_text("utf-8")
    metrics = json.loads((out / "evaluate" / "metrics.json").read_text())
    assert metrics["psnr"]["value"] > metrics["baselines"]["first_frame"]["psnr"]["value"]
    assert log(out / "state")[-1]["depth_accuracy"] > log(out / "state")[1]["depth_accuracy"]
    assert (out / "rollout" / "views.mp4").stat().st_size > 10_000


def test_the_demo_and_the_readmes_example_run_from_a_wheel_outside_the_checkout(tmp_path):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", ROOT)
    path = {"cwd": tmp_path, "PYTHONPATH": str(tmp_path / "site")}
    assert str(tmp_path) in run(sys.executable, "-c", "import wc_jax; print(wc_jax.__file__)", **path)
    run(sys.executable, tmp_path / "site" / "bin" / "wc-jax", "demo", **path)
    summary = json.loads((tmp_path / "runs" / "demo" / "summary.json").read_text())
    assert (summary["clients"], round(summary["seconds"]), summary["states"]) == (4, 20, "predicted")
    assert summary["retrieved_from_peers"] > 10
    assert "(2, 4, 120, 160, 3)" in run(sys.executable, "-c", EXAMPLE, **path, JAX_DISABLE_MOST_OPTIMIZATIONS="1")


def test_the_notebook_goes_from_loading_to_a_distilled_model(tmp_path, monkeypatch):
    (tmp_path / "docs").mkdir()
    (tmp_path / "experiments").symlink_to(ROOT / "experiments")
    monkeypatch.setenv("TOUR_STEPS", "2")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(ROOT / "docs" / "tour.ipynb", 4)
    for cell in notebook.cells:
        cell.source = cell.source.replace('"--config.sample_every=0",', '"--config.val_batches=1",')
    nbclient.execute(notebook, cwd=str(tmp_path / "docs"), timeout=900)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 4
    (run_folder,) = (tmp_path / "runs").iterdir()
    assert bundle.load(run_folder / "model").spec.denoising_steps == 1
    assert log(run_folder)[-1]["step"] == 2
