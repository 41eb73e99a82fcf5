"""The scripts with `--compile_for`, which builds a run's programs by the code that a real run uses."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

from tests.paper import CONFIGS
from wc_jax.errors import InputError
from wc_jax.parallel.mesh import MeshShape, training_mesh
from wc_jax.parallel.topology import Topology

SCRIPTS = {
    "stage1": "stage1_bidirectional",
    "stage2": "stage2_player_state",
    "stage2s": "stage2_player_state",
    "stage3": "stage3_causal",
    "stage4": "stage4_distill",
    "state_model": "train_state_model",
}
TPUS = {"v4:64": {"fsdp": 8}, "v5e:256": {}}
SMALLER = {"model.generator.layers": 2, "frames": 5}
SMALLER_STATE = {
    f"model.{key}": 1
    for key in ("state_model.layers", "state_model.action_layers", "depth_head.blocks", "depth_head.half_blocks")
}
NO_VALIDATION = {"validate_every": 0, "sample_every": 0}

needs_gpu_compiler = pytest.mark.skipif(Topology("h100", 8).missing_compiler is not None, reason="needs [rehearsal]")


def rehearse(config, topology, folder, **settings):
    """Returns what the script says. It runs in an empty `folder`, and must leave it so."""
    script = CONFIGS.parent / f"{SCRIPTS[config]}.py"
    command = [sys.executable, script, f"--config={CONFIGS / config}.py:paper", f"--compile_for={topology}"]
    command += [f"--config.{key}={value}" for key, value in settings.items()]
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert not list(folder.iterdir())
    return done.stdout


def table(said):
    """Returns the rows of a compiled rehearsal by program, each with its cells by heading."""
    header, *rows = (re.split(r"\s{2,}", line.strip()) for line in said.splitlines() if line.startswith("  "))
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def assert_plan_is_near_the_peak(said):
    planned = float(re.search(r"estimate of the peak is ([\d.]+) GB", said)[1])
    assert planned == pytest.approx(max(float(row["Peak"]) for row in table(said).values()), rel=0.15)


@pytest.mark.slow
@needs_gpu_compiler
def test_stage_4_compiles_for_eight_nodes_of_h100s_and_gathers_the_student_once(tmp_path):
    said = rehearse("stage4", "h100:64", tmp_path)
    rows = table(said)
    assert {"initial states", "rollout", "decode", "pick window", "export"} <= rows.keys()
    for step in ("generator step", "critic step"):
        assert 10 < float(rows[step]["all-gather"]) <= 80
        assert float(rows[step]["reduce-scatter"]) > 4 * float(rows[step]["all-reduce"])
        assert rows[step]["(of samples)"] == rows[step]["all-to-all"] == "0"
        assert 1 < float(rows[step]["Roofline (s)"]) < 4
    assert rows["rollout"]["(of samples)"] == rows["decode"]["all-gather"] == "0"
    assert_plan_is_near_the_peak(said)


@pytest.mark.slow
@needs_gpu_compiler
def test_a_second_process_finds_a_step_with_cudnn_in_the_compilation_cache(tmp_path):
    first, second = (rehearse("stage2", "h100:64", tmp_path, **NO_VALIDATION) for _ in range(2))
    assert [table(said)["train step"]["Cached"] for said in (first, second)] == ["no", "yes"]
    assert_plan_is_near_the_peak(first)


@pytest.mark.slow
@needs_gpu_compiler
@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ("stage3", SMALLER | NO_VALIDATION | {"memory.share": 1, "model.generator.remat_keeps": "attention"}),
        ("state_model", SMALLER_STATE | {"batch_size": 64, "validate_every": 0}),
    ],
)
def test_the_other_runs_compile_for_h100s(tmp_path, config, settings):
    """These leave out the programs that are like those of stages 2 and 4, because each takes a minute to compile."""
    step = table(rehearse(config, "h100:64", tmp_path, **settings))["train step"]
    assert float(step["(of samples)"]) == 0 < float(step["Peak"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "topology"),
    [
        ("stage1", "v5e:256"),
        ("stage2s", "v4:64"),
        ("stage3", "v5e:256"),
        *(("stage4", x) for x in TPUS),
    ],
)
def test_every_stage_is_built_for_tpus(tmp_path, config, topology):
    said = rehearse(config, topology, tmp_path, **TPUS[topology] | ({} if config == "stage4" else SMALLER))
    steps = ("generator step", "critic step") if config == "stage4" else ("train step", "validation loss")
    assert all(f"Compiling {name} ..." in said for name in (*steps, "rollout", "decode", "export"))
    assert ("They were not compiled" in said) == bool(Topology.parse(topology).missing_compiler)


@pytest.mark.parametrize(
    ("topology", "shape"),
    [
        ("h100:64", (1, 64, 1)),
        ("h100:64", (8, 8, 1)),
        ("h100:256", (1, 64, 4)),
        ("h100:24", (3, 4, 2)),
        ("v4:64", (8, 8, 1)),
        ("v5p:64", (8, 2, 4)),
        ("v5e:256", (1, 64, 4)),
        ("v5e:512", (2, 64, 4)),
    ],
)
def test_a_mesh_has_every_device_and_keeps_what_fits_inside_a_node_or_slice(topology, shape):
    devices = Topology.parse(topology).described_devices()
    arranged = training_mesh(MeshShape(*shape), devices).devices
    assert arranged.shape == shape
    assert set(arranged.flat) == set(devices)
    slices = np.vectorize(lambda device: device.slice_index)(arranged)
    for size in (shape[2], shape[1] * shape[2]):
        if size <= (slices == 0).sum():
            assert not np.ptp(slices.reshape(-1, size), axis=1).any()


@pytest.mark.parametrize("text", ["", "h100", "h100:0", "h100:-8", "h100:12", "v4:48", "b200:8", "h100:99999999"])
def test_an_unknown_topology_is_refused(text):
    with pytest.raises(InputError, match="--compile_for"):
        Topology.parse(text)
