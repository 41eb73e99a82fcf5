"""What the release of format 2 wrote still opens."""

import subprocess
import tarfile
from pathlib import Path

import chex
import numpy as np
import pytest

from tests import runs
from wc_jax.cli.main import main
from wc_jax.weights import bundle

pytestmark = pytest.mark.slow


@pytest.fixture
def version_2(version_1, tmp_path, monkeypatch):
    folder = tmp_path / "version_2"
    with tarfile.open(Path(__file__).parent / "version2.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    (version_1 / "data").rename(folder / "data")
    monkeypatch.chdir(folder)
    return folder


def go_on(folder, train, stage):
    """Returns the last line of a run's log as it was, and as it is after resuming from step 2."""
    workdir = folder / f"stage{stage}"
    want = runs.logged(workdir)[-1]
    (workdir / "model").rename(folder / "finished")
    train(stage, workdir, "tiny", log_every=1, validate_every=0, sample_every=0)
    assert [row["step"] for row in runs.logged(workdir)] == [1, 2, 3]
    return want, runs.logged(workdir)[-1]


def test_its_stage_3_goes_on_as_it_would_have(version_2, train):
    want, got = go_on(version_2, train, 3)
    assert (got["loss"], got["grad_norm"]) == pytest.approx((want["loss"], want["grad_norm"]), rel=2e-3)
    chex.assert_trees_all_close(bundle.load("stage3/model").params, bundle.load("finished").params, atol=1e-4)


def test_its_stage_4_goes_on(version_2, train):
    """That release showed recall only frame 0 in stage 4, so the losses are only near those that it had."""
    want, got = go_on(version_2, train, 4)
    assert got["critic_loss"] == pytest.approx(want["critic_loss"], rel=0.05)
    chex.assert_trees_all_close(bundle.load("stage4/model").params, bundle.load("finished").params, atol=1e-3)


def test_its_shipped_bundles_give_the_first_block_that_they_gave(version_2):
    if subprocess.run(["git", "cat-file", "-e", "75d4f5c"], cwd=bundle.SHIPPED, check=False).returncode:
        pytest.skip("needs a full clone")
    shipped = {"model": "stage4", "state-model": "state", "data": "rounds"}
    options = (f"--{option}=shipped@75d4f5c:{name}" for option, name in shipped.items())
    main(["rollout", *options, "--clients=2", "--seconds=0.2", "--out=out"])
    for name, want in np.load("expected/shipped.npz").items():
        np.testing.assert_allclose([np.load(f"out/client_{slot}/{name}.npy") for slot in range(2)], want, atol=1e-3)
