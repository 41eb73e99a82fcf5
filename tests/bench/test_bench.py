import json
import subprocess
import sys

import pytest

from wc_jax import presets, timing
from wc_jax.bench import blocks, report, workload
from wc_jax.client.client import Client
from wc_jax.game import COUNTER_STRIKE
from wc_jax.spec import ModelSpec
from wc_jax.training import cost

ABSENT = "av grain huggingface_hub ml_collections pydantic safetensors tensorflow_datasets tqdm zmq"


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
    report.main(parts=["block", "generator"], clients=2, as_json=True, given=work)
    figures = json.loads(capsys.readouterr().out)
    assert (figures["realtime_factor"], figures["block_share_of_matmul"]) == (4, 0.8578)


@pytest.mark.slow
def test_the_benchmark_runs_with_little_but_jax():
    code = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT.split()}))
from wc_jax import presets
presets.DOOM = presets.TINY
sys.argv = "bench --json --fp8 --parts block generator diffusers".split()
runpy.run_module("wc_jax.bench", run_name="__main__")
"""
    figures = json.loads(subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True).stdout)
    assert figures["block_ms"] > figures["decoding_ms"] > 0
    assert 0 < figures["fp8_error"] < 0.1
    assert figures["forward_vs_diffusers"] is None
