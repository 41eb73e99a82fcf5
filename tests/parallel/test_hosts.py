"""Two processes of two devices each, on loopback, against one device that works through its batch in two parts.

The data is the synthetic OpenCS2 match, and the configs are the paper's with small sizes, from a bare backbone on.
"""

import functools
import json
import shutil

import jax
import numpy as np
import pytest

from tests import counter_strike as cs
from tests import runs
from wc_jax.cli.main import main
from wc_jax.errors import InputError
from wc_jax.system import paths
from wc_jax.weights import bundle, tensors

STAGES = {
    "1": (("injector_hidden", "signal_hidden", "ray_hidden"), {"steps": 3, "keep_steps": "(1,)", "sample_every": 3}),
    "2s": ((), {"memory.share": 1.0, "memory.recent": 4}),
    "3": ((), {"memory.share": 1.0, "lora.rank": 2}),
    "4": ((), {"critic_optimizer.b1": 0.5}),
}


def two_hosts(work, folder):
    return runs.two_hosts(functools.partial(runs.start, work, JAX_NUM_CPU_DEVICES="2"), folder)


def write_backbone(tmp_path, opencs2):
    cs.write_release(tmp_path / "release", tmp_path / "scratch", cs.FRAME)
    added = "control", "observer_signals", "ray_embedding", "state_injector"
    whole = tensors.read(tmp_path / "release" / "worldcast_4step_bf16.safetensors")
    backbone = {name: x for name, x in whole.items() if not any(part in name for part in added)}
    tensors.write(tmp_path / "release" / "diffusion_pytorch_model.safetensors", backbone)
    main(["convert", str(tmp_path / "release"), "--stage", "1", *cs.prepare(opencs2, "", tmp_path / "two/0/model")[2:]])


def commands(tmp_path, opencs2, name, **common):
    """Both sets of runs start from the two processes' models. With momentum, a checkpoint holds the gradient."""
    common |= {"data": opencs2 / "set", "steps": 1, "batch_size": 4, "frames": 9, "sample_every": 0, "log_every": 1}
    common |= {"validate_every": 0}
    common |= {"optimizer.b1": 0.5, "model.generator.dtype": "float32"}  # The dress rehearsal has bfloat16.
    models = {stage: tmp_path / "two" / stage / "model" for stage in ("0", *STAGES)}
    for before, (stage, (absent, own)) in zip(models, STAGES.items(), strict=False):
        sizes = {f"model.generator.{key}": value for key, value in cs.SIZES.items() if key not in absent}
        judges = {"teacher": models["2s"], "critic": tmp_path / "critic"} if stage == "4" else {}
        yield runs.stage(stage, "paper", tmp_path / name / stage, init=models[before], **common | sizes | own | judges)
    options = "--model", models["4"], "--data", opencs2 / "recordings", "--out", tmp_path / name / "rollout"
    yield ["rollout", *map(str, options), "--clients", "2", "--seconds", "1", "--states", "recorded", "--scene", "off"]


def gradients(state):
    leaves = jax.tree.leaves_with_path(state)
    return np.concatenate([leaf.ravel() for path, leaf in leaves if "'mu'" in jax.tree_util.keystr(path)])


@pytest.mark.slow
@runs.on_loopback
def test_two_hosts_train_every_stage_and_play_as_one_device_does(opencs2, tmp_path):
    write_backbone(tmp_path, opencs2)
    cs.write_release(tmp_path / "unused", tmp_path / "critic", cs.FRAME, stage=2, dtype="float32")
    two = tmp_path / "two"
    one = tmp_path / "one"
    log = tmp_path / "log"
    with two_hosts(list(commands(tmp_path, opencs2, "two")), tmp_path) as hosts:
        for host in hosts:
            runs.finish(*host)

    shutil.copytree(two / "1", one / "1", ignore=shutil.ignore_patterns("model", "3"))  # To go on from step 1.
    runs.finish(runs.start(list(commands(tmp_path, opencs2, "one", accumulate=2)), log), log)
    for stage in STAGES:
        for theirs, ours in zip(runs.logged(two / stage), runs.logged(one / stage), strict=True):
            assert all(ours[key] == pytest.approx(theirs[key], rel=1e-4) for key in ours if key.endswith("loss"))
        states = [runs.checkpoint(run / stage, ours["step"]) for run in (two, one)]
        for parts in (
            [[state[name] for state in states] for name in ("student", "critic")] if stage == "4" else [states]
        ):
            got, want = map(gradients, parts)
            assert np.linalg.norm(got - want) < 1e-4 * np.linalg.norm(want)
    assert "memory_loss" in runs.logged(two / "3")[0]
    jax.tree.map(np.testing.assert_array_equal, bundle.load(two / "4/model").params, states[0]["student"]["ema"])
    np.testing.assert_allclose(*(np.load(run / "rollout/client_1/latents.npy") for run in (two, one)), atol=1e-3)


@pytest.mark.slow
@runs.on_loopback
def test_two_hosts_share_the_segments_of_an_evaluation(tmp_path):
    scoring = ["evaluate", "--seconds", "0.2", "--stretches", "3", "--scene", "off"]
    with two_hosts([[*scoring, "--clips", "--out", str(tmp_path / "shared")]], tmp_path) as hosts:
        for host in hosts:
            runs.finish(*host)
    main([*scoring, "--out", str(tmp_path / "alone")])
    shared, alone = (json.loads((tmp_path / name / "metrics.json").read_text()) for name in ("shared", "alone"))
    np.testing.assert_allclose(shared["by_stretch"]["psnr"], alone["by_stretch"]["psnr"], rtol=1e-3)


def test_a_bucket_is_found_under_its_mount(tmp_path, monkeypatch):
    (tmp_path / "mounts").write_text("proc /proc proc rw 0 0\nmine /mnt/my\\040runs fuse.gcsfuse rw 0 0\n")
    monkeypatch.setattr(paths, "_MOUNTS", tmp_path / "mounts")
    assert str(paths.local_path("gs://mine/runs/stage4")) == "/mnt/my runs/runs/stage4"
    with pytest.raises(InputError, match=r"gcsfuse --implicit-dirs .* other"):
        paths.local_path("gs://other/runs")
