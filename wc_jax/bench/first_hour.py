"""Checks a new machine with what a first run meets: its devices, kernels, a full-size block, decoding and training.

    python -m wc_jax.bench.first_hour

It needs no weights or data. Each check is a process of its own, so one that fails or crashes does not stop the others.
All but the last need only JAX, Flax, optax, Orbax and chex.
"""

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import NamedSharding, PartitionSpec

from wc_jax.bench import kernels, report, workload
from wc_jax.client.decoding import Decoder
from wc_jax.data.made_up import windows
from wc_jax.diffusion import samplers
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.autoencoders.wan import WanVae
from wc_jax.models.conditions import bind
from wc_jax.models.layers import Params
from wc_jax.models.random_weights import random_params
from wc_jax.models.spec import ModelConfig
from wc_jax.parallel import attention, compiler, devices, products
from wc_jax.parallel.mesh import client_mesh
from wc_jax.parallel.pod import Pod
from wc_jax.system import timing
from wc_jax.training.config import FlowConfig, LoraConfig, OptimizerConfig
from wc_jax.training.objectives import flow
from wc_jax.training.parameters import adapters
from wc_jax.training.parameters.optimizer import TrainState, initial_state, make_optimizer
from wc_jax.training.planning import cost
from wc_jax.world.frames import Window

_KERNEL_ERROR = 0.05  # The most that bfloat16 with a fused kernel may differ from float32 without.
_PACKAGES = re.compile(r"(wc.jax|jax.*|flax|optax|orbax.*|libtpu|nvidia.(cudnn|cublas|nccl).*)", re.I)
_VARIABLES = re.compile(r"XLA_.*|LIBTPU_INIT_ARGS|JAX_PLATFORMS|CUDA_VISIBLE_DEVICES")


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise AssertionError(what)


def check_devices(preset: str) -> dict[str, Any]:
    """Times a product on each device, and sums a number from each over all of them."""
    rates = []
    for device in jax.local_devices():
        with jax.default_device(device):
            rates.append(timing.matmul_ceiling("float32" if device.platform == "cpu" else "bfloat16") / 1e12)
    count = jax.device_count()
    numbers = jax.device_put(np.arange(count), NamedSharding(client_mesh(count), PartitionSpec("client")))
    _require(numbers.sum() == sum(range(count)), "a sum over the devices is wrong")
    _require(device.platform == "cpu" or min(rates) > 0.7 * max(rates), f"device {np.argmin(rates)} is slow")
    found = f"{count} x {device.device_kind} ({device.client.platform_version.splitlines()[-1]})"
    return {"found": found, "usable_gb": devices.memory_bytes() / 1e9, "least_tflops": min(rates)}


def check_determinism(preset: str) -> dict[str, Any]:
    """Runs two equal backward passes of attention as `deterministic=True` does. Some versions of XLA crash in that."""
    device = jax.local_devices()[0]
    options = compiler.tuned_options(device.platform, device.device_kind, deterministic=True)
    x = jax.random.normal(jax.random.key(0), (1, 2, 504, 128), jnp.bfloat16)

    def twice(x: jax.Array) -> jax.Array:
        once = attention.attend(x, x, x)
        return attention.attend(once, once, once).astype(jnp.float32).sum()

    gradient = jax.jit(jax.grad(twice), compiler_options=options)
    _require((gradient(x) == gradient(x)).all(), "a gradient did not repeat")
    return {"repeats": True}


def check_decoder(preset: str) -> dict[str, Any]:
    """Decodes with the Wan2.2 VAE block by block, as clients do, and compares that with decoding all at once."""
    config = WanVae() if preset == "paper" else WanVae(size=(32, 32), dim=2, decoder_dim=2, blocks=1)
    vae = Autoencoder(config, random_params(config.param_shapes())).on_device()
    latents = jax.random.normal(jax.random.key(0), (1, 5, *config.latent_shape))
    decoder = Decoder(vae, client_mesh(1), clients=1)
    by_block = np.concatenate([decoder.fetch(decoder.dispatch(part)) for part in jnp.split(latents, [1], 1)], 1)
    error = float(np.abs(np.float32(by_block) - np.float32(vae.decode(latents)[0])).mean())
    _require(by_block.std() > 0 and error < 2, f"its pictures are blank, or off by {error:.1f} of 255")
    return {"block_ms": 1e3 * timing.median_seconds(decoder.dispatch, latents[:, 1:]), "error": error}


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


CHECKS: dict[str, Callable[[str], dict[str, Any]]] = {
    "devices": check_devices,
    "kernels": check_kernels,
    "determinism": check_determinism,
    "block": check_block,
    "decoder": check_decoder,
    "training": check_training,
}


def _outcome(*arguments: str) -> tuple[str, str]:
    """Runs a module in a process of its own, and returns its verdict and its last line."""
    with subprocess.Popen(
        [sys.executable, "-m", *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as check:
        assert check.stdout
        lines = [line.decode(errors="replace").strip() for line in check.stdout]
    if not check.returncode:
        return "ok", next(line for line in reversed(lines) if line.startswith("= ")).removeprefix("= ")
    print(*lines[-40:], sep="\n")
    errors = [line for line in lines if re.match(r"\S*(Error|Exception|error)\b", line)] or lines or [""]
    return "FAILED", f"{errors[-1][:300]} (exit status {check.returncode})"


def _setting() -> list[str]:
    """Describes the system, the packages and the variables that matter. It names neither the user nor the host."""
    packages = sorted({f"{x.name} {x.version}" for x in importlib.metadata.distributions() if _PACKAGES.match(x.name)})
    variables = [f"{name}={value}" for name, value in os.environ.items() if _VARIABLES.match(name)]
    return [f"{platform.platform()}, Python {platform.python_version()}", ", ".join(packages), *variables]


def main(preset: str | None) -> None:
    """Runs every check, and prints a report. This process leaves the devices to those of the checks."""
    lines = []

    def run(name: str, *arguments: str) -> str:
        print(f"Checking: {name} ...", flush=True)
        began = time.perf_counter()
        verdict, line = _outcome(*arguments)
        lines.append(f"{verdict:8}{name:12}{time.perf_counter() - began:5.0f} s   {line}")
        return line

    for name in CHECKS:
        found = run(name, "wc_jax.bench.first_hour", f"--check={name}", f"--preset={preset or 'paper'}")
        preset = preset or ("doom" if " x cpu " in found else "paper")
    if importlib.util.find_spec("grain"):
        run("stage 4", "wc_jax.bench.first_run", "paper_lora" if preset == "paper" else "tiny")
    else:
        lines.append("skipped stage 4, which needs `./run.sh setup`")
    print("\nTo report a problem, paste this:\n", "```", *_setting(), f"preset {preset}", *lines, "```", sep="\n")
    sys.exit(any(line.startswith("FAILED") for line in lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", choices=["paper", "mid", "doom"], help="default: paper, and on a CPU doom")
    parser.add_argument("--check", choices=CHECKS, help="run only this one, in this process")
    given = parser.parse_args()
    if given.check:
        devices.use_most_of_gpus()
        figures = CHECKS[given.check](given.preset or "paper").items()
        print("=", ", ".join(f"{key} {x:.3g}" if isinstance(x, float) else f"{key} {x}" for key, x in figures))
    else:
        main(given.preset)
