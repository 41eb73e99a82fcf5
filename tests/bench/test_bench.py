import json
import os
import re
import subprocess
import sys

import jax
import pytest

from tests.small import SMALL_MINI
from wc_jax.bench import blocks, first_hour, measure, workload
from wc_jax.cli.main import main
from wc_jax.client.client import Client
from wc_jax.game import COUNTER_STRIKE
from wc_jax.models import presets
from wc_jax.models.spec import ModelSpec
from wc_jax.training.planning import cost

ABSENT = "av grain huggingface_hub ml_collections pydantic safetensors tensorflow_datasets tqdm zmq"
SITE = f"""
import dataclasses, sys
if any(word.startswith("--check") for word in sys.orig_argv):
    sys.modules.update(dict.fromkeys({ABSENT.split()}))
from wc_jax.models import presets
generator = dataclasses.replace(presets.MINI.generator, **{SMALL_MINI | {"layers": 1}})
presets.DOOM = presets.MINI = dataclasses.replace(presets.MINI, generator=generator)
presets.MODELS.update(tiny=presets.MINI, mini=presets.MINI)
"""


def test_a_block_of_the_paper_is_86_tflop():
    spec = ModelSpec(**vars(presets.PAPER), stage=4, game=COUNTER_STRIKE, latent_shape=(24, 42, 48))
    assert [cost.block_flops(spec, frames) / 1e12 for frames in (21, 17)] == pytest.approx([85.78, 73.75], abs=0.01)


def test_the_report_turns_known_times_into_the_right_shares(monkeypatch):
    """Two of the paper's clients, on a device that takes a quarter of a second for their block of one second."""
    spec = ModelSpec(**vars(presets.PAPER), stage=4, game=COUNTER_STRIKE, latent_shape=(24, 42, 48))
    monkeypatch.setattr(blocks, "closed_loop", lambda *_: {"block": 0.25})
    monkeypatch.setattr(blocks, "generator_parts", lambda *_: {"generator": 0.2})
    monkeypatch.setattr(measure, "matmul_ceiling", lambda _: 1000e12)
    work = workload.Workload(Client(spec, shares_scene=True), None, None)
    found = measure.measure(lambda _: work, ["block", "generator"], clients=2)
    figures = {key: value for row in found for key, value in row.items()}
    assert (figures["realtime_factor"], figures["block_share_of_matmul"]) == pytest.approx((4, 0.8578), abs=1e-4)


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ("--devices 4 --device v5e --decoder taew2_2", "With --chips 4 it fits.* can run in real time"),
        ("--device 4090", "it fits.* cannot run in real time"),
        ("--device 4070 --preset paper_fast --quantize auto --decoder taew2_2", "it fits.* can run in real time"),
    ],
)
def test_a_plan_for_clients_ends_in_a_verdict(capsys, options, verdict):
    main(["plan", "--serve", "1", *options.split()])
    assert re.search(verdict, capsys.readouterr().out.splitlines()[-1])


@pytest.mark.parametrize(("device", "message"), [("v5e", "do not fit"), ("2080", "choose from h100")])
def test_a_plan_for_clients_that_cannot_be_is_refused(device, message):
    with pytest.raises(SystemExit, match=message):
        main(["plan", "--serve", "1", "--device", device])


def with_small_presets(folder, *arguments):
    """Runs a module with a shrunken `mini` in place of the small presets, and returns what it prints."""
    (folder / "sitecustomize.py").write_text(SITE)
    quick = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "PYTHONPATH": str(folder)}
    done = subprocess.run([sys.executable, "-m", *arguments], stdout=subprocess.PIPE, text=True, env=quick, cwd=folder)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.slow
def test_the_first_hour_passes_and_ends_in_a_report(tmp_path):
    """Only the check of stage 4 has the other packages."""
    report = with_small_presets(tmp_path, "wc_jax.bench.first_hour").split("```")[1]
    assert re.findall(r"^ok +(\w+)", report, re.M) == [*first_hour.CHECKS, "stage"]
    assert f"jaxlib {jax.__version__}" in report
    assert "resumed at step" in report
    assert not list(tmp_path.glob("first_run*"))


@pytest.mark.slow
def test_the_benchmark_times_a_block_and_the_real_training_steps(tmp_path):
    options = "--preset=mini", "--json", "--quantize=fp8", "--parts", "generator", "diffusers", "training"
    said = with_small_presets(tmp_path, "wc_jax.cli.main", "bench", *options)
    figures = json.loads(said)
    assert figures["generator_ms"] > figures["steps_ms"] > 0
    assert 0 < figures["quantize_error"] < 0.1
    assert min(figures["stage2_step_ms"], figures["stage4_step_ms"], figures["stage4_tflops"]) > 0
    assert figures["forward_vs_diffusers"] is None


def test_a_misspelt_device_is_shown_as_it_was_typed():
    with pytest.raises(SystemExit, match="'h100x1' is not KIND:COUNT; name one of h100, a100, 4090"):
        main(["bench", "--compile_for", "h100x1"])
