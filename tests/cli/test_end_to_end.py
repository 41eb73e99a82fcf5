"""The documented commands, as processes of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from data_pipeline.doom import isolation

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


@pytest.mark.skipif(not isolation.available(), reason="the engine would open a port on every interface")
@pytest.mark.skipif(not (ROOT / ".venv" / "installed").exists(), reason="needs ./run.sh setup")
def test_train_tiny_goes_from_recording_to_video(tmp_path):
    run("./run.sh", "train", "tiny", WC_JAX_RUNS=str(tmp_path))
    out = tmp_path / "tiny"
    assert log(out / "stage1")[-1]["val_loss"] < 0.8 * log(out / "stage1")[0]["val_loss"]
    assert all(list((out / f"stage{stage}" / "samples").glob("*.mp4")) for stage in range(1, 5))
    assert all(list((out / f"stage{stage}" / "tensorboard").iterdir()) for stage in range(1, 5))
    metrics = json.loads((out / "evaluate" / "metrics.json").read_text())
    assert metrics["psnr"]["value"] > metrics["baselines"]["first_frame"]["psnr"]["value"]
    assert log(out / "state")[-1]["depth_accuracy"] > log(out / "state")[1]["depth_accuracy"]
    assert (out / "rollout" / "views.mp4").stat().st_size > 10_000


def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", ROOT)
    path = {"cwd": tmp_path, "PYTHONPATH": str(tmp_path / "site")}
    assert str(tmp_path) in run(sys.executable, "-c", "import wc_jax; print(wc_jax.__file__)", **path)
    run(sys.executable, tmp_path / "site" / "bin" / "wc-jax", "demo", **path)
    summary = json.loads((tmp_path / "runs" / "demo" / "summary.json").read_text())
    assert (summary["clients"], round(summary["seconds"]), summary["states"]) == (4, 20, "predicted")
    assert summary["retrieved_from_peers"] > 10
