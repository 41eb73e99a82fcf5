"""The parts of the benchmark that run in this process, on a `Workload`."""

import platform
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from wc_jax.bench import backbone, blocks, retrieval
from wc_jax.bench.workload import Workload
from wc_jax.models.quantized import Format
from wc_jax.parallel import products
from wc_jax.system import machine, timing
from wc_jax.training.planning import cost

Figures = dict[str, Any]


def in_ms(seconds: dict[str, float]) -> Figures:
    return {f"{name}_ms": 1e3 * value for name, value in seconds.items()}


def matmul_ceiling(dtype: str) -> float:
    """Returns the FLOP/s of the fastest of several large square matmuls, made as a model of that `dtype` makes them."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (side, side), products.types(dtype).operand)
    return 2 * side**3 / min(timing.repeated_seconds(jax.jit(lambda x: products.matmul(x, x, dtype)), matrix))


def _setting(work: Workload, clients: int) -> Figures:
    """Returns the hardware and the sizes to which the figures apply."""
    c = work.spec.generator
    device = jax.local_devices()[0]
    cores = machine.usable_cores()
    return {
        "hardware": f"{cores} {platform.machine()} cores" if device.platform == "cpu" else device.device_kind,
        "jax": jax.__version__,
        "precision": c.dtype,
        "sizes": f"width {c.dim}, {c.heads} heads, feed-forward {c.ffn_dim}, {c.layers} layers",
        "tokens": "{} x {}".format(*work.spec.token_grid),
        "window_frames": blocks.window_frames(work),
        "clients": clients,
    }


def _rounding_error(exact: Workload, rounded: Workload, clients: int) -> float:
    """Returns the error that eight bits cause in a block's latents, relative to the latents' norm."""
    step, arguments = blocks.generator_block(exact, clients)
    want, got = (np.asarray(step(work.weights, *arguments)) for work in (exact, rounded))
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def measure(
    load: Callable[[Format | None], Workload], parts: Sequence[str], *, clients: int, eight_bits: Format | None = None
) -> Iterator[Figures]:
    """Yields the figures as they come. The closed loop goes first, so that the peak of memory is its own.

    `load` returns the workload on the device, in a format of eight bits or in none.
    """
    work = load(eight_bits)
    spec = work.spec
    yield _setting(work, clients) | {"quantize": eight_bits or "off"}
    if "block" in parts:
        seconds = blocks.closed_loop(work, clients)
        realtime = spec.clock.block_seconds / seconds["block"]
        yield in_ms(seconds) | {"realtime_factor": realtime, "peak_gib": timing.peak_bytes() / 2**30}
    if eight_bits:
        yield {"quantize_error": _rounding_error(load(None), work, clients)}
    ceiling = matmul_ceiling(spec.generator.dtype)
    yield {"matmul_tflops": ceiling / 1e12}
    if "generator" in parts:
        seconds = blocks.generator_parts(work, clients)
        flops = cost.block_flops(spec.sampled(prefill_every=1), blocks.window_frames(work))
        share = clients * flops / seconds["generator"] / ceiling
        yield in_ms(seconds) | {"block_tflop": flops / 1e12, "block_share_of_matmul": share}
    if "retrieval" in parts:
        found = retrieval.compare()
        times = in_ms({"large_retrieval": found["ours"], "plain_retrieval": found["plain"]})
        yield times | {"retrieval_same_decisions": found["same"], "retrieval_vs_plain": found["plain"] / found["ours"]}
    if "diffusers" in parts and backbone.comparable(spec):
        # Without rematerialisation, and with both frameworks on the device, few of the paper's layers fit.
        layers = min(spec.generator.layers, 4)
        ours = backbone.time_dit(work, layers)
        theirs = {dtype: backbone.time_diffusers(work, layers, dtype) for dtype in ("float32", "bfloat16")}
        for index, name in enumerate(("forward", "train_step")):
            yield in_ms({name: ours[index]} | {f"diffusers_{dtype}_{name}": x[index] for dtype, x in theirs.items()})
            yield {f"{name}_vs_diffusers_float32": theirs["float32"][index] / ours[index]}
            yield {f"{name}_vs_diffusers": min(x[index] for x in theirs.values()) / ours[index]}
    elif "diffusers" in parts:
        yield {"forward_vs_diffusers": None, "train_step_vs_diffusers": None}
    for players in (2, 4, 8, 16) if "crowd" in parts else ():
        yield in_ms(
            {
                f"{kind}_{players}_players": backbone.seconds_per_player(work, players, jointly=kind == "joint")
                for kind in ("client", "joint")
            }
        )
