"""Checks a new accelerator: its kernels, a full-size block, and a training step with sampling and a save.

    python -m wc_jax.bench.first_hour

It needs only JAX, Flax, optax, Orbax and chex, and no weights or data. A check that fails does not stop the others.
"""

import argparse
import dataclasses
import functools
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

from wc_jax import timing
from wc_jax.bench import kernels, report, workload
from wc_jax.client.conditions import bind
from wc_jax.data.made_up import windows
from wc_jax.diffusion import samplers
from wc_jax.models.layers import Params
from wc_jax.models.random_weights import random_params
from wc_jax.parallel import products
from wc_jax.parallel.pod import Pod
from wc_jax.spec import ModelConfig
from wc_jax.training import adapters, cost, flow
from wc_jax.training.config import FlowConfig, LoraConfig, OptimizerConfig
from wc_jax.training.optimizer import TrainState, initial_state, make_optimizer
from wc_jax.world.frames import Window

_KERNEL_ERROR = 0.05  # The most that bfloat16 with a fused kernel may differ from float32 without.


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise AssertionError(what)


def check_kernels(preset: str) -> dict[str, Any]:
    """Compares this platform's attention kernel in bfloat16 with the plain one in float32, in every mode."""
    kernel = kernels.FUSED.get(jax.default_backend(), "mixed" if products.types("bfloat16").is_mixed else "plain")
    grid = (12, 21) if preset == "paper" else (2, 3)
    errors = []
    for mode in kernels.MODES:
        with jax.default_matmul_precision("highest"):
            exact = kernels.results(mode, "plain", "float32", grid)
        errors.append(kernels.worst_error(kernels.results(mode, kernel, "bfloat16", grid), exact))
        _require(errors[-1] < _KERNEL_ERROR, f"{kernel} is off by {errors[-1]:.3f} in the mode {mode}")
    return {"kernel": kernel, "worst_error": max(errors)}


def check_block(preset: str) -> dict[str, Any]:
    """Runs the benchmark of a closed-loop block, on one device."""
    work = jax.device_put(workload.of_preset(preset, None).changed(1, None))
    found = {
        key: x for row in report.measure(lambda _: work, ["block"], clients=1, fp8=False) for key, x in row.items()
    }
    return {key: found[key] for key in ("block_ms", "decoding_ms", "realtime_factor", "peak_gib", "matmul_tflops")}


def check_training(preset: str) -> dict[str, Any]:
    """Trains stage 2's adapters for some steps on all devices, samples from them, and saves and restores them."""
    spec = dataclasses.replace(workload.shapes_of_preset(preset, None, fp8=False).spec, stage=2)
    config = FlowConfig(
        stage=2,
        data="",
        steps=100,
        batch_size=jax.device_count(),
        frames=41 if preset == "paper" else 5,
        model=ModelConfig(spec.generator, spec.conditioning, spec.schedule, spec.sampling),
        lora=LoraConfig(rank=8),
        optimizer=OptimizerConfig(lr=1e-4),
    )
    pod = Pod.of_devices(jax.devices(), config.mesh_shape(jax.device_count()))
    shapes = spec.param_shapes()
    part = adapters.Partition.of(config, shapes, {})
    prompt = np.ones((1, 1, spec.generator.text_dim), np.float32) if spec.generator.text_dim else None
    objective = flow.objective(spec, config.loss, prompt)  # type: ignore[arg-type]
    optimizer = make_optimizer(config.optimizer, config.steps)

    @pod.jit_step
    def train_step(state: TrainState, base: Params, batch: Window) -> tuple[TrainState, jax.Array]:
        metrics, grads = objective.gradients(config, state.params, batch, jnp.array(0), base)
        updates, opt_state = optimizer.update(grads, state.opt_state, state.params)
        return state.replace(params=optax.apply_updates(state.params, updates), opt_state=opt_state), metrics["loss"]

    @pod.jit
    def sample(params: Params, batch: Window) -> jax.Array:
        first = batch.frames.latents[:, :1]
        noise = jax.random.normal(jax.random.key(0), batch.frames.latents[:, 1:].shape)
        generator = bind(spec, params, prompt, batch)  # type: ignore[arg-type]
        return jnp.isfinite(samplers.sample_bidirectional(generator, spec.schedule, first, noise, 2)).all()

    def first_state() -> TrainState:
        return initial_state(config, part.trained(shapes, seed=0))

    base = pod.place(random_params(shapes, spec.generator.dtype))
    rows = windows(
        spec.game, spec.clock, spec.latent_shape, size=len(pod.own_rows(config.batch_size)), frames=config.frames
    )
    batch = pod.assemble(jax.device_get(rows), config.batch_size)
    state = pod.jit(first_state, layout=None)()
    losses = []

    def step() -> None:
        nonlocal state
        state, loss = train_step(state, base, batch)
        losses.append(float(loss))

    seconds = timing.median_seconds(step)
    _require(losses[-1] < losses[0], f"the loss of one batch went from {losses[0]} to {losses[-1]}")
    _require(sample(adapters.joined(base, state.params), batch), "a sample is not finite")
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(folder) / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(Path(folder) / "state", state)
    _require(jax.tree.all(jax.tree.map(jnp.array_equal, state, restored)), "the checkpoint came back changed")
    rate = cost.step_flops(config, spec) / seconds / pod.mesh.size
    return {"step_ms": 1e3 * seconds, "tflops_per_device": rate / 1e12}


def _outcome(check: Callable[[], dict[str, Any]]) -> tuple[bool, str]:
    """Runs a check, and returns whether it passed and a line about it."""
    try:
        return True, ", ".join(f"{key} {x:.3g}" if isinstance(x, float) else f"{key} {x}" for key, x in check().items())
    except Exception as error:  # Whatever a new device does, the other checks are still of use.
        traceback.print_exc()
        return False, (str(error).strip() or type(error).__name__).splitlines()[0][:200]


def main(preset: str) -> None:
    """Runs every check, and prints a report."""
    lines = [f"{jax.device_count()} x {jax.devices()[0].device_kind}, JAX {jax.__version__}, preset {preset}"]
    passed = []
    for name, check in {"kernels": check_kernels, "block": check_block, "training": check_training}.items():
        print(f"Checking the {name} ...", flush=True)
        began = time.perf_counter()
        holds, line = _outcome(functools.partial(check, preset))
        passed.append(holds)
        lines.append(f"{'ok' if holds else 'FAILED':8}{name:10}{time.perf_counter() - began:4.0f} s   {line}")
    print("", *lines, sep="\n")
    sys.exit(not all(passed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", choices=["paper", "mid", "doom"], help="default: paper, and on a CPU doom")
    main(parser.parse_args().preset or ("doom" if jax.default_backend() == "cpu" else "paper"))
