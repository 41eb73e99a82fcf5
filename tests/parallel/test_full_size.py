"""The paper's model as clients, and in the plan. Lowering shows that a program is valid, not that it compiles."""

import json
import os
import re
import subprocess
import sys

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from tests import paper
from wc_jax.bench import roofline, workload
from wc_jax.cli.main import main
from wc_jax.models.conditions import window_conditions
from wc_jax.parallel import attention
from wc_jax.parallel.mesh import CLIENT, TENSOR
from wc_jax.parallel.topology import Topology
from wc_jax.training.feeding.stand_ins import assumed_spec

SCORES = re.compile(r"[x,\[<]6[x,]\d{4,}[x,](\d{4,}|512)[x\]]")


@pytest.mark.slow
def test_a_closed_loop_block_of_two_clients_lowers_for_four_v5e_chips():
    """It must use the fused kernel, and have no scores of a chip's heads between a block's tokens and any keys."""
    chip = AbstractDevice(device_kind="TPU v5 lite", num_cores=1, platform="tpu")
    mesh = AbstractMesh((1, 4), (CLIENT, TENSOR), (AxisType.Auto,) * 2, abstract_device=chip)
    traced = roofline.traced_block(workload.shapes_of_preset("paper", None, eight_bits=None), mesh, clients=2)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "tpu_custom_call" in text
    assert "all_reduce" in text
    assert not SCORES.search(text)


@pytest.mark.slow
@pytest.mark.skipif(Topology("h100", 1).missing_compiler is not None, reason="needs [rehearsal]")
@pytest.mark.parametrize(("preset", "copies"), [("paper", 0.12), ("paper_fast", 0.2)])
def test_a_block_on_an_h100_copies_neither_weights_nor_cache(preset, copies):
    """One copy of the three layers' caches would be 0.39 GB. A carried cache moves some of its recent frames."""
    code = f"""
import dataclasses
from wc_jax.models import presets
from wc_jax.cli.main import main
model = presets.MODELS["{preset}"]
presets.MODELS["{preset}"] = dataclasses.replace(model, generator=dataclasses.replace(model.generator, layers=3))
main("bench --compile_for=h100 --preset {preset} --json".split())
"""
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE, check=True)
    figures = json.loads(done.stdout)
    assert figures["weight_and_cache_copies_gb"] < copies
    assert figures["products_ms"] + figures["attention_ms"] > 0.8 * figures["roofline_ms"]
    assert figures["total_ms"] > figures["roofline_ms"] + 0.002 * figures["kernels"]
    if preset == "paper":  # In float32 and channels first, Wan's decoder would add 8 GB.
        assert figures["wan_peak_with_decoder_gb"] - figures["peak_gb"] < 4.5


def test_plain_attention_would_show_such_scores():
    queries, keys = (jax.ShapeDtypeStruct((1, 6, frames * 252, 128), "bfloat16") for frames in (4, 21))
    with attention.using("plain"):
        traced = jax.jit(attention.attend).trace(queries, keys, keys)
    assert SCORES.search(traced.lower(lowering_platforms=("tpu",)).as_text())


@pytest.mark.parametrize(("stage", "preset"), [("2s", "paper"), (3, "paper"), (4, "paper"), (4, "paper_fast")])
def test_adapters_are_planned_to_train_on_one_h100(capsys, stage, preset):
    main(["plan", f"--config={paper.CONFIGS}/stage{stage}.py:{preset}_lora", "--devices", "1"])
    assert "It fits" in capsys.readouterr().out


@pytest.mark.parametrize(("device", "count", "layout"), [("v4", 64, "sequence 1"), ("v5e", 256, "sequence 4")])
def test_stage_4_is_planned_to_fit_with_the_papers_batch_and_window(capsys, device, count, layout):
    command = ["plan", f"--config={paper.CONFIGS}/stage4.py:paper", "--devices", str(count), "--device", device]
    main(command)
    main([*command, "--utilisation", "0.2"])
    said = capsys.readouterr().out
    assert f"batch 64, on {count} x {device}, as data 1 x fsdp 64 x {layout}" in said
    assert "It fits" in said
    times = re.findall(r"take ([\d.]+) (minutes|hours)", said)
    usual, slower = (float(number) * (60 if unit == "hours" else 1) for number, unit in times)
    assert slower == pytest.approx(2 * usual, rel=0.02)


def test_the_plan_of_stage_4_is_near_the_peak_that_was_compiled_for_64_h100s(capsys):
    """`--compile_for=h100:64` gives 26.3 GB. That takes minutes, and with few layers XLA lays memory out otherwise."""
    main(["plan", f"--config={paper.CONFIGS}/stage4.py", "--devices", "64"])
    assert float(re.search(r"estimated +([\d.]+)", capsys.readouterr().out)[1]) == pytest.approx(26.3, rel=0.15)


def test_a_plan_chooses_microbatches_that_fit_or_names_them(capsys):
    command = ["plan", f"--config={paper.CONFIGS}/stage4.py", "--devices", "8", "--config.steps=5"]
    with pytest.raises(SystemExit, match=r"does not fit .* it would with --config\.accumulate=\d"):
        main([*command, "--config.accumulate=1"])
    main(command)
    assert "The layout has accumulate 8, gather_student on." in capsys.readouterr().out


def test_positions_keep_their_precision_where_products_have_few_bits():
    """By default a TPU rounds the operands of a float32 product to bfloat16, and a GPU to TensorFloat-32."""
    spec = assumed_spec(paper.load_config(4))

    def conditions(params, batch):
        return jax.vmap(
            lambda window: window_conditions(spec, params, window, window.frames.latents[:1], anchor=0, field="on")
        )(batch)

    text = jax.jit(conditions).lower(spec.param_shapes(), paper.windows(1, 5)).as_text()
    assert all("HIGHEST" in line for line in text.splitlines() if "dot_general" in line)
