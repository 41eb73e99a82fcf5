"""The paper's model on 64 TPUs that are not there. Lowering shows that a program is valid, not that it compiles."""

import contextlib
import functools
import math
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests import paper
from wc_jax.cli.main import main
from wc_jax.cli.plan import spec_for
from wc_jax.client.block import Inputs
from wc_jax.client.program import Program, Weights
from wc_jax.client.session import Feed, compile_for
from wc_jax.models.cells import CellTable
from wc_jax.parallel import attention
from wc_jax.parallel.mesh import BATCH, CLIENT, DATA, FSDP, shardings
from wc_jax.state_spec import StateSpec
from wc_jax.training import cost
from wc_jax.world.frames import take

TPU = AbstractDevice(device_kind="TPU v5", num_cores=2, platform="tpu")


@contextlib.contextmanager
def on_tpus(mesh):
    with jax.sharding.use_abstract_mesh(mesh), attention.using("splash"), jax.default_matmul_precision("default"):
        yield


def placed(tree, where):
    return jax.tree.map(
        lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), tree, jax.tree.broadcast(where, tree)
    )


def lower(function, *arguments):
    """It must use splash, and have no scores of 24 heads between all of a block's tokens and any keys."""
    text = jax.export.export(function, platforms=["tpu"])(*arguments).mlir_module()
    assert "tpu_custom_call" in text
    assert not re.search(r"tensor<[\dx]*24x\d{4,}x(\d{4,}|512)x", text)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, "2s", 3, 4])
def test_a_training_step_lowers(stage):
    mesh = AbstractMesh((1, 64), (DATA, FSDP), (AxisType.Auto,) * 2, abstract_device=TPU)
    for step, state, batch in paper.steps(paper.load_config(stage))[stage == "2s" :]:
        jitted = jax.jit(step, out_shardings=(shardings(state[0], mesh), None))
        with on_tpus(mesh):
            lower(jitted, *placed(state, shardings(state, mesh)), placed(batch, NamedSharding(mesh, BATCH)), 0)


@pytest.mark.slow
def test_a_closed_loop_block_lowers():
    mesh, spec = AbstractMesh((64,), (CLIENT,), (AxisType.Auto,), abstract_device=TPU), spec_for(paper.load_config(4))
    heads = StateSpec(
        game=spec.game, latent_shape=spec.latent_shape, cells=CellTable((256.0, 256.0, 64.0), ((0,) * 4,))
    )
    weights = placed(Weights(spec.param_shapes(), paper.PROMPT, heads.param_shapes()), NamedSharding(mesh, P()))

    def feed(window):
        frames = window.frames
        table = frames.players.replace(path=jax.numpy.zeros((*frames.visible.shape, 4, 3)))
        return Feed(Inputs(frames.controls, frames.visible), take(table, np.s_[:, :, 0]), take(table, 0))

    first = paper.windows(64, 1)
    start, steps = compile_for(Program(spec, heads, predicted=True, shares_scene=True), mesh)
    with on_tpus(mesh):
        state = jax.eval_shape(start, weights, 0, first.seat, first.frames.latents, jax.eval_shape(feed, first))
        lower(
            steps[False],
            weights,
            placed(state, NamedSharding(mesh, P(CLIENT))),
            jax.eval_shape(feed, paper.windows(64, 4)),
        )


@pytest.mark.parametrize(
    ("stage", "preset"), [(1, "paper"), (1, "paper_long"), (3, "paper_noscene"), (4, "paper_noscene")]
)
def test_the_other_runs_trace(stage, preset):
    step, state, batch = paper.steps(paper.load_config(stage, preset))[0]
    assert jax.eval_shape(step, *state, batch, 0)[0] == state[0]


def compiled_state_bytes():
    config, mesh = paper.load_config(4), jax.make_mesh((1, 64), (DATA, FSDP))
    (_, (student, teacher, _), _), (_, (critic, _), _) = paper.steps(config)
    state = placed(whole := (student, teacher, critic), shardings(whole, mesh))
    return jax.jit(lambda _: 0, keep_unused=True).lower(state).compile().memory_analysis().argument_size_in_bytes


def test_stage_4_fits_32_gb_and_the_plan_has_the_compilers_count_of_its_state(capsys):
    main(["plan", f"--config={paper.CONFIGS}/stage4.py:paper", "--devices", "64", "--device", "v4"])
    planned = 1e9 * float(re.search(r"= state +([\d.]+)", capsys.readouterr().out)[1])
    script = "from tests.parallel.test_full_size import compiled_state_bytes as count; print(count())"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "64"}
    counted = int(
        subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=paper.CONFIGS.parents[1])
    )
    assert counted <= 2.5 * 2**30
    assert planned == pytest.approx(counted, rel=0.05)


def test_a_plan_that_does_not_fit_names_one_that_does():
    command = ["plan", f"--config={paper.CONFIGS}/stage4.py", "--devices", "8", "--config.steps=5"]
    with pytest.raises(SystemExit, match=r"does not fit .* it would with --config\.accumulate=\d") as error:
        main(command)
    main([*command, re.search(r"--config\.accumulate=\d", error.value.code)[0]])


def test_the_count_of_flops_gives_the_papers_block():
    flops = functools.partial(cost.forward_flops, spec_for(paper.load_config(4)))
    assert math.isclose(flops(cost._causal(17)) + 4 * flops(cost.Pass(4, 4 * 21)), 85.78e12, rel_tol=1e-3)
