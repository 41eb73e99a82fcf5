import json
import subprocess
import sys

import pytest

from wc_jax import presets
from wc_jax.game import COUNTER_STRIKE
from wc_jax.spec import ModelSpec
from wc_jax.training import cost

ABSENT = "av grain huggingface_hub ml_collections pydantic safetensors tensorflow_datasets tqdm zmq"


def test_a_block_of_the_paper_is_86_tflop():
    spec = ModelSpec(**vars(presets.PAPER), stage=4, game=COUNTER_STRIKE, latent_shape=(24, 42, 48))
    assert [cost.block_flops(spec, frames) / 1e12 for frames in (21, 17)] == pytest.approx([85.78, 73.75], abs=0.01)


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
    assert figures["realtime_factor"] == pytest.approx(16 / 17.5 / figures["block_ms"] * 1e3, rel=0.01)
    share = 2 * figures["block_tflop"] / figures["generator_ms"] * 1e3 / figures["matmul_tflops"]
    assert figures["block_share_of_matmul"] == pytest.approx(share, rel=0.01)
    assert 0 < figures["fp8_error"] < 0.1
    assert figures["forward_vs_diffusers"] is None
