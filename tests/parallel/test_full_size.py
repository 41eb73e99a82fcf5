"""The paper's model as clients, and in the plan. Lowering shows that a program is valid, not that it compiles."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests import paper
from wc_jax.cli.main import main
from wc_jax.client.block import PlayerInputs
from wc_jax.client.client import Client, Weights
from wc_jax.client.mesh_driver import BlockInputs, jitted_functions
from wc_jax.models.cells import CellTable
from wc_jax.parallel import attention
from wc_jax.parallel.absent import without_cudnn
from wc_jax.parallel.mesh import CLIENT
from wc_jax.state_spec import StateSpec
from wc_jax.training.stand_ins import assumed_spec
from wc_jax.world.frames import take

PLATFORMS = {
    "tpu": (AbstractDevice(device_kind="TPU v5", num_cores=2, platform="tpu"), "tpu_custom_call"),
    "gpu": (
        AbstractDevice(device_kind="NVIDIA H100 80GB HBM3", num_cores=None, platform="gpu"),
        "dot_product_attention_fwd",
    ),
}

SCORES = re.compile(r"[x,\[<]24[x,]\d{4,}[x,](\d{4,}|512)[x\]]")


def placed(tree, where):
    return jax.tree.map(
        lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), tree, jax.tree.broadcast(where, tree)
    )


@pytest.mark.slow
@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_closed_loop_block_is_built_with_two_clients_on_each_device(platform):
    """It must use the fused kernel, and have no scores of 24 heads between all of a block's tokens and any keys."""
    device, kernel = PLATFORMS[platform]
    mesh = AbstractMesh((32,), (CLIENT,), (AxisType.Auto,), abstract_device=device)
    spec = assumed_spec(paper.load_config(4))
    heads = StateSpec(
        game=spec.game, latent_shape=spec.latent_shape, cells=CellTable((256.0, 256.0, 64.0), ((0,) * 4,))
    )
    weights = placed(Weights(spec.param_shapes(), paper.PROMPT, heads.param_shapes()), NamedSharding(mesh, P()))

    def feed(window):
        frames = window.frames
        table = frames.players.replace(path=jax.numpy.zeros((*frames.visible.shape, 4, 3)))
        return BlockInputs(PlayerInputs(frames.controls, frames.visible), take(table, np.s_[:, :, 0]), take(table, 0))

    first = paper.windows(64, 1)
    start, steps, _ = jitted_functions(Client(spec, heads, predicts_states=True, shares_scene=True), mesh)
    with jax.sharding.use_abstract_mesh(mesh), without_cudnn(), jax.default_matmul_precision("default"):
        state = jax.eval_shape(start, weights, 0, first.info, first.frames.latents, jax.eval_shape(feed, first))
        inputs = placed(state, NamedSharding(mesh, P(CLIENT))), jax.eval_shape(feed, paper.windows(64, 4))
        traced = steps[False].trace(weights, *inputs)
        # cuDNN's call cannot be lowered without devices.
        text = traced.lower(lowering_platforms=("tpu",)).as_text() if platform == "tpu" else str(traced.jaxpr)
    assert kernel in text
    assert not SCORES.search(text)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_plain_attention_would_show_such_scores(platform):
    queries, keys = (jax.ShapeDtypeStruct((1, 24, frames * 252, 128), "bfloat16") for frames in (4, 21))
    with attention.using("plain"):
        traced = jax.jit(attention.attend).trace(queries, keys, keys)
    assert SCORES.search(
        traced.lower(lowering_platforms=("tpu",)).as_text() if platform == "tpu" else str(traced.jaxpr)
    )


@pytest.mark.parametrize(("device", "count", "layout"), [("v4", 64, "sequence 1"), ("v5e", 256, "sequence 4")])
def test_stage_4_is_planned_to_fit_with_the_papers_batch_and_window(capsys, device, count, layout):
    command = ["plan", f"--config={paper.CONFIGS}/stage4.py:paper", "--devices", str(count), "--device", device]
    main(command)
    main([*command, "--utilisation", "0.2"])
    said = capsys.readouterr().out
    assert f"batch 64, on {count} x {device}, as data 1 x fsdp 64 x {layout}" in said
    assert "It fits" in said
    usual, slower = map(float, re.findall(r"take ([\d.]+) hours", said))
    assert slower == pytest.approx(2 * usual, rel=0.01)


def test_a_plan_that_does_not_fit_names_one_that_does():
    command = ["plan", f"--config={paper.CONFIGS}/stage4.py", "--devices", "8", "--config.steps=5"]
    with pytest.raises(SystemExit, match=r"does not fit .* it would with --config\.accumulate=\d") as error:
        main(command)
    main([*command, re.search(r"--config\.accumulate=\d", error.value.code)[0]])
