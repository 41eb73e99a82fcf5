import json
import os
import subprocess
import sys

import pytest

from tests.runs import NO_PRIORS
from wc_jax import presets, timing
from wc_jax.bench import blocks, report, workload
from wc_jax.cli.main import main
from wc_jax.client.client import Client
from wc_jax.game import COUNTER_STRIKE
from wc_jax.spec import ModelSpec
from wc_jax.training import cost

ABSENT = "av grain huggingface_hub ml_collections pydantic safetensors tensorflow_datasets tqdm zmq"
SMALL = {key.removeprefix("model.generator."): value for key, value in NO_PRIORS.items()} | {"layers": 1}


def test_a_block_of_the_paper_is_86_tflop():
    spec = ModelSpec(**vars(presets.PAPER), stage=4, game=COUNTER_STRIKE, latent_shape=(24, 42, 48))
    assert [cost.block_flops(spec, frames) / 1e12 for frames in (21, 17)] == pytest.approx([85.78, 73.75], abs=0.01)


def test_the_report_turns_known_times_into_the_right_shares(monkeypatch, capsys):
    """Two of the paper's clients, on a device that takes a quarter of a second for their block of one second."""
    spec = ModelSpec(**vars(presets.PAPER), stage=4, game=COUNTER_STRIKE, latent_shape=(24, 42, 48))
    monkeypatch.setattr(blocks, "closed_loop", lambda *_: {"block": 0.25})
    monkeypatch.setattr(blocks, "generator_parts", lambda *_: {"generator": 0.2})
    monkeypatch.setattr(timing, "matmul_ceiling", lambda _: 1000e12)
    work = workload.Workload(Client(spec, shares_scene=True), None, None)
    report.main(parts=["block", "generator"], clients=2, as_json=True, given=lambda _: work)
    figures = json.loads(capsys.readouterr().out)
    assert (figures["realtime_factor"], figures["block_share_of_matmul"]) == (4, 0.8578)


def test_four_small_chips_are_planned_to_serve_a_client_and_one_is_not(capsys):
    main(["plan", "--serve", "1", "--devices", "4", "--device", "v5e"])
    assert capsys.readouterr().out.endswith(" 4.\n")
    with pytest.raises(SystemExit, match="do not fit"):
        main(["plan", "--serve", "1", "--devices", "1", "--device", "v5e"])


def with_little_but_jax(module, arguments, generator):
    """Runs a module with the `tiny` generator, changed by `generator`, as the `doom` preset. Returns what it prints."""
    code = f"""
import dataclasses, runpy, sys
sys.modules.update(dict.fromkeys({ABSENT.split()}))
from wc_jax import presets
presets.DOOM = dataclasses.replace(presets.TINY, generator=dataclasses.replace(presets.TINY.generator, **{generator}))
sys.argv = ["", *{arguments.split()}]
runpy.run_module({module!r}, run_name="__main__")
"""
    quick = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    return subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, check=True, env=quick).stdout


@pytest.mark.slow
def test_the_first_hour_passes_with_little_but_jax():
    said = with_little_but_jax("wc_jax.bench.first_hour", "", SMALL)
    assert [line.split()[:2] for line in said.splitlines()[-3:]] == [
        ["ok", x] for x in ("kernels", "block", "training")
    ]


@pytest.mark.slow
def test_the_benchmark_runs_with_little_but_jax():
    figures = json.loads(with_little_but_jax("wc_jax.bench", "--json --fp8 --parts generator diffusers", SMALL))
    assert figures["generator_ms"] > figures["steps_ms"] > 0
    assert 0 < figures["fp8_error"] < 0.1
    assert figures["forward_vs_diffusers"] is None
