"""Checks a new machine with what a first run meets: its devices, kernels, a full-size block, decoding and training.

    python -m wc_jax.bench.first_hour

It needs no weights or data. Each check is a process of its own, so one that fails or crashes does not stop the others.
All but the last need only JAX, Flax, chex and jaxtyping.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from wc_jax.bench import kernels, workload
from wc_jax.bench.measure import Figures, matmul_ceiling, measure
from wc_jax.client.decoding import Decoder
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.autoencoders.wan import WanVae
from wc_jax.models.random_weights import random_params
from wc_jax.parallel import attention, compiler, devices, products
from wc_jax.parallel.mesh import client_mesh
from wc_jax.system import timing

_KERNEL_ERROR = 0.05  # The most that bfloat16 with a fused kernel may differ from float32 without.
_PACKAGES = re.compile(r"(wc.jax|jax.*|flax|optax|orbax.*|libtpu|nvidia.(cudnn|cublas|nccl).*)", re.I)
_VARIABLES = re.compile(r"XLA_.*|LIBTPU_INIT_ARGS|JAX_PLATFORMS|CUDA_VISIBLE_DEVICES")


def _require(holds: object, what: str) -> None:
    if not holds:
        raise AssertionError(what)


def check_devices(preset: str) -> Figures:
    """Times a product on each device, and sums a number from each over all of them."""
    rates = []
    for device in jax.local_devices():
        with jax.default_device(device):
            rates.append(matmul_ceiling("bfloat16") / 1e12)
    count = jax.device_count()
    numbers = jax.device_put(np.arange(count), NamedSharding(client_mesh(count), PartitionSpec("client")))
    _require(numbers.sum() == sum(range(count)), "a sum over the devices is wrong")
    _require(device.platform == "cpu" or min(rates) > 0.7 * max(rates), f"device {np.argmin(rates)} is slow")
    found = f"{count} x {device.device_kind} ({device.client.platform_version.splitlines()[-1]})"
    return {"found": found, "usable_gb": devices.memory_bytes() / 1e9, "least_tflops": min(rates)}


def check_determinism(preset: str) -> Figures:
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


def check_decoder(preset: str) -> Figures:
    """Decodes with the Wan2.2 VAE block by block, as clients do, and compares that with decoding all at once."""
    config = WanVae() if preset == "paper" else WanVae(size=(32, 32), dim=2, decoder_dim=2, blocks=1)
    vae = Autoencoder(config, random_params(config.param_shapes())).on_device()
    latents = jax.random.normal(jax.random.key(0), (1, 5, *config.latent_shape))
    decoder = Decoder(vae, client_mesh(1), clients=1)
    by_block = np.concatenate([decoder.fetch(decoder.dispatch(part)) for part in jnp.split(latents, [1], 1)], 1)
    error = float(np.abs(np.float32(by_block) - np.float32(vae.decode(latents)[0])).mean())
    _require(by_block.std() > 0 and error < 2, f"its pictures are blank, or off by {error:.1f} of 255")
    return {"block_ms": 1e3 * timing.median_seconds(decoder.dispatch, latents[:, 1:]), "error": error}


def check_kernels(preset: str) -> Figures:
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


def check_block(preset: str) -> Figures:
    """Runs the benchmark of a closed-loop block, on one device."""
    work = jax.device_put(workload.of_preset(preset, None).changed(1, None))
    found = {key: x for row in measure(lambda _: work, ["block"], clients=1) for key, x in row.items()}
    return {key: found[key] for key in ("block_ms", "decoding_ms", "realtime_factor", "peak_gib", "matmul_tflops")}


CHECKS: dict[str, Callable[[str], Figures]] = {
    "devices": check_devices,
    "kernels": check_kernels,
    "determinism": check_determinism,
    "block": check_block,
    "decoder": check_decoder,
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
