"""Stage 4 with all that surrounds its programs: downloads, files, two processes, a signal and a restart."""

import functools
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import constants

from tests import counter_strike as cs
from tests import hub as mock
from tests import runs
from tests.paper import CONFIGS
from wc_jax.cli.main import main
from wc_jax.weights import release

OPEN_FILES = 256
PARTS = 2000
STEPS = 240  # In these, each process reads from more parts than it may have open.
SMALL_RELEASE = """
from wc_jax.weights import convert, release

release.HASHES.clear()
convert.to_bundle.__kwdefaults__["size"] = {size}
"""


def with_many_parts(source, out):
    """Returns a training set whose parts are all the one of `source`."""
    shutil.copytree(source, out, copy_function=os.symlink, ignore=shutil.ignore_patterns("dataset.json"))
    manifest = json.loads((source / "dataset.json").read_text())
    (part,) = manifest["parts"]["train"]
    manifest["parts"]["train"] = [f"copy-{number}" for number in range(PARTS)]
    for name in manifest["parts"]["train"]:
        (out / name).symlink_to(source / part)
    (out / "dataset.json").write_text(json.dumps(manifest))
    return out


def launch(command, environment, log, **job):
    limited = ["bash", "-c", f'ulimit -n {OPEN_FILES} && exec "$@"', "bash", *command]
    with log.open("w") as file:
        return subprocess.Popen(limited, stdout=file, stderr=file, env=environment | job)


@pytest.mark.slow
@runs.on_loopback
def test_two_processes_distil_the_published_model_through_sigterm_to_a_bundle_that_plays(
    opencs2, tmp_path, monkeypatch
):
    cs.write_site(tmp_path / "site", tmp_path / "scratch", cs.FRAME)
    (home := tmp_path / "home").mkdir()
    (tmp_path / "sitecustomize.py").write_text(SMALL_RELEASE.format(size=cs.FRAME))
    run = tmp_path / "run"
    settings = {"data": with_many_parts(opencs2 / "set", tmp_path / "set"), "steps": STEPS, "frames": 5}
    settings |= {"batch_size": 2, "log_every": 1, "keep_steps": "(1,)", "validate_every": STEPS, "sample_every": STEPS}
    command = [sys.executable, CONFIGS.parent / "stage4_distill.py", *runs.stage(4, "paper", run, **settings)[1:]]

    with mock.serving(tmp_path / "site", tmp_path / "cache", monkeypatch) as downloads:
        environment = {name: x for name, x in os.environ.items() if not name.startswith(("HF_", "XDG_"))}
        environment |= {"HOME": str(home), "PYTHONPATH": str(tmp_path), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
        environment |= {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_DISABLE_TELEMETRY": "1"}
        start = functools.partial(runs.two_hosts, functools.partial(launch, command, environment), tmp_path)

        with start() as hosts:
            runs.wait_for(lambda: runs.saved_steps(run), *(process for process, _ in hosts))
            hosts[1][0].terminate()
            said, _ = (runs.finish(*host, status=143) for host in hosts)
        first, stopped = runs.saved_steps(run)
        assert f"saved step {stopped};" in said
        before = runs.logged(run)
        shard = max(run.glob(f"checkpoints/{stopped}/default/ocdbt.process_1/d/*"), key=lambda x: x.stat().st_size)
        shard.write_bytes(shard.read_bytes()[:100])

        with start() as hosts:
            said, _ = (runs.finish(*host) for host in hosts)
        assert f"Checkpoint {stopped} is damaged" in said
        assert f"Going on from checkpoint {first}." in said
        assert "keeps the settings" not in said
        assert [row.get("critic_loss") for row in runs.logged(run)[: len(before)]] == [
            row.get("critic_loss") for row in before
        ]
        assert [row["step"] for row in runs.logged(run) if "val_frechet" in row] == [0, STEPS]
        assert len(list(run.glob("samples/*.mp4"))) == 2
        assert "than its parent" in said
        assert (run / "verdict.png").exists()
        assert len(downloads) == len(set(downloads))
        assert {release.GENERATORS["3"], release.GENERATORS["2"]} <= set(downloads)
        assert any((run / "compiled").iterdir())
        assert not (home / ".cache/wc_jax/compiled").exists()

        options = f"--data hf://{release.REPO} --clients 1 --seconds 1 --states recorded --scene off"
        main(["rollout", "--model", str(run / "model"), *options.split(), "--out", str(tmp_path / "out")])
    latents = np.load(tmp_path / "out/client_0/latents.npy")
    assert latents.shape == (5, 8, 10, 48)
    assert json.loads((tmp_path / "out/summary.json").read_text())["restarts"] == 0 < latents[1:].std()
