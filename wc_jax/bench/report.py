"""Runs the benchmark's parts, and prints what they found."""

import json
import math
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from wc_jax.bench import backbone, blocks, options, retrieval, roofline, training, workload
from wc_jax.bench.workload import Workload
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.autoencoders.wan import WanVae
from wc_jax.parallel import absent
from wc_jax.parallel.devices import DEVICES
from wc_jax.parallel.topology import Topology
from wc_jax.system import machine, timing
from wc_jax.training.planning import cost

Figures = dict[str, Any]


def _ms(seconds: dict[str, float]) -> Figures:
    return {f"{name}_ms": 1e3 * value for name, value in seconds.items()}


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


def _fp8_error(exact: Workload, rounded: Workload, clients: int) -> float:
    """Returns the error that FP8 weights cause in a block's latents, relative to the latents' norm."""
    step, arguments = blocks.generator_block(exact, clients)
    want, got = (np.asarray(step(work.weights, *arguments)) for work in (exact, rounded))
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def measure(load: Callable[[bool], Workload], parts: Sequence[str], *, clients: int, fp8: bool) -> Iterator[Figures]:
    """Yields the figures as they come. The closed loop goes first, so that the peak of memory is its own.

    `load` returns the workload on the device, with or without FP8.
    """
    work = load(fp8)
    spec = work.spec
    yield _setting(work, clients) | {"fp8": fp8}
    if "block" in parts:
        seconds = blocks.closed_loop(work, clients)
        realtime = spec.clock.block_seconds / seconds["block"]
        yield _ms(seconds) | {"realtime_factor": realtime, "peak_gib": timing.peak_bytes() / 2**30}
    if fp8:
        yield {"fp8_error": _fp8_error(load(False), work, clients)}
    ceiling = timing.matmul_ceiling(spec.generator.dtype)
    yield {"matmul_tflops": ceiling / 1e12}
    if "generator" in parts:
        seconds = blocks.generator_parts(work, clients)
        flops = cost.block_flops(spec, blocks.window_frames(work))
        share = clients * flops / seconds["generator"] / ceiling
        yield _ms(seconds) | {"block_tflop": flops / 1e12, "block_share_of_matmul": share}
    if "retrieval" in parts:
        found = retrieval.compare()
        times = _ms({"large_retrieval": found["ours"], "plain_retrieval": found["plain"]})
        yield times | {"retrieval_same_decisions": found["same"], "retrieval_vs_plain": found["plain"] / found["ours"]}
    if "diffusers" in parts and backbone.comparable(spec):
        # Without rematerialisation, and with both frameworks on the device, few of the paper's layers fit.
        layers = min(spec.generator.layers, 4)
        pairs = zip(backbone.time_dit(work, layers), backbone.time_diffusers(work, layers), strict=True)
        for name, (ours, theirs) in zip(("forward", "train_step"), pairs, strict=True):
            yield _ms({name: ours, f"diffusers_{name}": theirs}) | {f"{name}_vs_diffusers": theirs / ours}
    elif "diffusers" in parts:
        yield {"forward_vs_diffusers": None, "train_step_vs_diffusers": None}
    for players in (2, 4, 8, 16) if "crowd" in parts else ():
        yield _ms(
            {
                f"{kind}_{players}_players": backbone.seconds_per_player(work, players, jointly=kind == "joint")
                for kind in ("client", "joint")
            }
        )
    for stage in (2, 4) if "training" in parts else ():
        config, cut = training.fitting(work, stage)
        step = training.step_seconds(config, cut, work.weights.prompt)
        yield {
            f"stage{stage}_sizes": f"{config.batch_size} x {config.frames} frames, {cut.generator.layers} layers",
            f"stage{stage}_step_ms": 1e3 * step,
            f"stage{stage}_share_of_matmul": cost.step_flops(config, cut) / step / ceiling,
        }


def _rounded(value: Any) -> Any:
    """Rounds a positive float to four significant digits, and returns anything else as it is."""
    return round(value, 3 - math.floor(math.log10(value))) if isinstance(value, float) and value > 0 else value


def main(
    *,
    preset: str | None = None,
    parts: Sequence[str] = options.PARTS,
    clients: int | None = None,
    precision: str | None = None,
    fp8: bool = False,
    as_json: bool = False,
    compile_for: str | None = None,
    given: Callable[[bool], Workload] | None = None,
    time_api: Callable[[int], float] | None = None,
) -> None:
    """Runs the benchmark's `parts`, and prints a table of their figures.

    `given` takes `fp8`, and replaces the preset's random weights. `time_api` returns the seconds of a `Session.step`
    for a number of clients. With `compile_for`, only the roofline is printed. With `as_json`, the figures are printed
    as one JSON object, and the table goes to standard error as progress.
    """
    preset = preset or ("paper" if compile_for else "doom")
    clients = clients or (2 if preset == "doom" else 1)
    figures = {"preset": preset}

    def load(fp8: bool) -> Workload:
        work = given(fp8) if given else workload.of_preset(preset, precision, fp8=fp8)
        return jax.device_put(work.changed(clients, precision))

    def show(found: Figures) -> None:
        for key, value in found.items():
            figures[key] = _rounded(value)
            text = "not run" if value is None else figures[key]
            print(f"{key:30}{text}", file=sys.stderr if as_json else None, flush=True)

    if compile_for:
        topology = Topology.parse(f"{compile_for}:1" if compile_for.lower() in DEVICES else compile_for)
        absent.leave_accelerators_alone()
        shapes = workload.shapes_of_preset(preset, precision, fp8=fp8).changed(clients, precision)
        if preset == "paper":
            shapes = shapes.replace(autoencoder=Autoencoder(WanVae(), WanVae().param_shapes()))
        print("Compiling; the times are floors, and not measurements ...", file=sys.stderr, flush=True)
        show(roofline.report(shapes, topology, clients))
    else:
        for found in measure(load, parts, clients=clients, fp8=fp8):
            show(found)
    if "api" in parts:
        show(_ms({"api_step": time_api(clients)}) if time_api else {"api_step_ms": None})
    if as_json:
        print(json.dumps(figures))
