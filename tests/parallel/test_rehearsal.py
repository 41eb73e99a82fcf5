"""The scripts with `--compile_for`, which builds a run's programs by the code that a real run uses."""

import collections
import os
import pickle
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
    "stage2": "stage2_player_state",
    "stage2s": "stage2_player_state",
    "stage3": "stage3_causal",
    "stage4": "stage4_distill",
    "state_model": "train_state_model",
}
SMALLER = {"model.generator.layers": 2, "frames": 5}
SMALLER_STATE = {
    f"model.{key}": 1
    for key in ("state_model.layers", "state_model.action_layers", "depth_head.blocks", "depth_head.half_blocks")
}
NO_VALIDATION = {"validate_every": 0, "sample_every": 0}

needs_gpu_compiler = pytest.mark.skipif(Topology("h100", 8).missing_compiler is not None, reason="needs [rehearsal]")


KEEP_COSTS = """
import pickle, runpy, sys
from wc_jax.training.planning import report

check = report.require_compiled_fit
report.require_compiled_fit = lambda pod: (pickle.dump(pod.built, open("../costs", "wb")), check(pod))
del sys.argv[0]
sys.path.append({experiments!r})
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def rehearse(config, topology, folder, **settings):
    """Returns what the script says, and leaves its programs' costs in `folder`. It must write nothing itself."""
    code = KEEP_COSTS.format(experiments=str(CONFIGS.parent))
    command = [sys.executable, "-c", code, CONFIGS.parent / f"{SCRIPTS[config]}.py", f"--compile_for={topology}"]
    command += [f"--config={CONFIGS / config}.py:paper", *(f"--config.{key}={x}" for key, x in settings.items())]
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    (empty := folder / "empty").mkdir(exist_ok=True)
    done = subprocess.run(command, cwd=empty, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert not list(empty.iterdir())
    return done.stdout


def table(said):
    """Returns the rows of a compiled rehearsal by program, each with its cells by heading."""
    header, *rows = (re.split(r"\s{2,}", line.strip()) for line in said.splitlines() if line.startswith("  "))
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def planned_peak(said):
    return float(re.search(r"estimate of the peak is ([\d.]+) GB", said)[1])


@pytest.mark.slow
@needs_gpu_compiler
def test_stage_4_compiles_for_eight_nodes_of_h100s_and_its_rollout_copies_neither_weights_nor_cache(tmp_path):
    """It has the paper's widths and window, and two of its layers. A rollout's are unrolled, so all take minutes."""
    said = rehearse("stage4", "h100:64", tmp_path, **{"model.generator.layers": 2})
    rows = table(said)
    assert {"initial states", "rollout", "decode", "pick window", "export"} <= rows.keys()
    assert rows["rollout"]["(of samples)"] == rows["decode"]["all-gather"] == "0"
    costs = {built.name: built for built in pickle.loads((tmp_path / "costs").read_bytes())}
    for step in ("generator step", "critic step", "rollout"):
        # Only a rollout's kernels run for each of its ten blocks. They may write a block's keys, a tenth of the cache.
        copies = [x for x in costs[step].kernels if x.kind == "copy" and x.times >= 10]
        assert 0 < max(x.traffic for x in copies) < 2 * 3072 * 3072, step
    for step in ("generator step", "critic step"):
        moved = collections.Counter()
        for transfer in costs[step].transfers:
            moved["reduce" in transfer.collective, transfer.whole.dtype] += transfer.bytes
        assert moved[True, "bf16"] < 1e-3 * moved[True, "f32"]  # Gradients are summed in float32,
        assert moved[False, "bf16"] > 2 * moved[False, "f32"]  # and the layers' weights are gathered in bfloat16,
        assert moved[False, "bf16"] < 12 * 2 * 330e6  # a few times, and not for each of the rollout's 35 passes.
        assert rows[step]["(of samples)"] == rows[step]["all-to-all"] == "0"


@pytest.mark.slow
@needs_gpu_compiler
def test_a_second_process_finds_a_step_with_cudnn_in_the_compilation_cache(tmp_path):
    first, second = (rehearse("stage2", "h100:64", tmp_path, **NO_VALIDATION) for _ in range(2))
    assert [table(said)["train step"]["Cached"] for said in (first, second)] == ["no", "yes"]
    step = table(first)["train step"]
    assert float(step["reduce-scatter"]) > 4 * float(step["all-reduce"])
    assert planned_peak(first) == pytest.approx(float(step["Peak"]), rel=0.15)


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
    ("config", "topology", "settings", "layout"),
    [
        ("stage2s", "v4:64", SMALLER | {"fsdp": 8}, "data 8 x fsdp 8 x sequence 1"),
        ("stage3", "v5e:256", SMALLER | NO_VALIDATION, "data 1 x fsdp 64 x sequence 4"),
        ("stage4", "v4:64", SMALLER | NO_VALIDATION | {"frames": 9}, "accumulate 1, gather_student on"),
        ("stage4", "v5e:256", {}, "accumulate 1, gather_student off"),
    ],
    ids=["2s", "3", "4 on v4", "4 on v5e"],
)
def test_the_stages_are_built_for_tpus(tmp_path, config, topology, settings, layout):
    said = rehearse(config, topology, tmp_path, **settings)
    steps = {"generator step", "critic step"} if config == "stage4" else {"train step"}
    built = {x.name for x in pickle.loads((tmp_path / "costs").read_bytes())}
    assert built >= steps | {"export"} | (set() if "validate_every" in settings else {"rollout", "decode"})
    assert layout in said
    assert ("By this estimate it fits" in said) == bool(Topology.parse(topology).missing_compiler)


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
