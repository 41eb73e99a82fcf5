"""`wc-jax bench`: runs the benchmark's parts on a preset or a bundle, and prints what they found."""

import dataclasses
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax

from wc_jax.api.loading import load
from wc_jax.bench import roofline, scripts, sessions, workload
from wc_jax.bench.measure import Figures, in_ms, measure
from wc_jax.bench.workload import Workload
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.autoencoders.wan import WanVae
from wc_jax.models.quantized import Format, Quantization, format_for
from wc_jax.parallel import absent
from wc_jax.parallel.devices import DEVICES, capability
from wc_jax.parallel.topology import Topology


class Choice(NamedTuple):
    """What is to be timed. The fields are options of `wc-jax bench`."""

    preset: str
    model: str | None
    clients: int
    precision: str | None
    quantize: Quantization
    prefill_every: int | None


def timings(choice: Choice, parts: Sequence[str]) -> Iterator[Figures]:
    """Yields the figures of the benchmark's `parts` as they come."""
    preset, name, clients, precision, quantize, prefill_every = choice
    yield {"preset": name or preset}
    if "training" in parts:  # First, because the scripts need the devices, which this process has not yet taken.
        yield from scripts.training_steps("" if name else preset)
    model = load(name or "doom") if name or preset == "doom" else None

    def on_device(eight_bits: Format | None) -> Workload:
        if model is None:
            work = workload.of_preset(preset, precision, eight_bits=eight_bits)
        else:
            work = Workload(*dataclasses.replace(model, eight_bits=eight_bits).client(), model.bundle.autoencoder)
        return jax.device_put(work.changed(clients, precision, prefill_every))

    yield from measure(on_device, parts, clients=clients, eight_bits=format_for(quantize, capability()))
    if "api" in parts:
        yield in_ms({"api_step": sessions.api_step_seconds(model, clients)}) if model else {"api_step_ms": None}
    if "worlds" in parts:
        yield {"world_steps_per_second": model and sessions.world_steps_per_second(model, clients)}


def floors(choice: Choice, devices: str) -> Iterator[Figures]:
    """Yields the roofline of a block on some absent `devices`, such as "h100" or "h100:4"."""
    preset, _, clients, precision, quantize, prefill_every = choice
    topology = Topology.parse(f"{devices}:1" if devices.lower() in DEVICES else devices)
    absent.leave_accelerators_alone()
    eight_bits = format_for(quantize, DEVICES[topology.kind].capability)
    shapes = workload.shapes_of_preset(preset, precision, eight_bits=eight_bits)
    shapes = shapes.changed(clients, precision, prefill_every)
    others = {"wan": Autoencoder(WanVae(), WanVae().param_shapes())} if preset == "paper" else {}
    print("Compiling; the times are floors, and not measurements ...", file=sys.stderr, flush=True)
    yield {"preset": preset} | roofline.report(shapes, topology, clients, others)


def _rounded(value: object) -> object:
    """Rounds a positive float to four significant digits, and returns anything else as it is."""
    return round(value, 3 - math.floor(math.log10(value))) if isinstance(value, float) and value > 0 else value


def show(found: Iterable[Figures], *, as_json: bool) -> None:
    """Prints a table of the figures. With `as_json`, it goes to standard error, and one JSON object follows."""
    figures = {}
    for key, value in (row for some in found for row in some.items()):
        figures[key] = _rounded(value)
        text = "not run" if value is None else figures[key]
        print(f"{key:32} {text}", file=sys.stderr if as_json else None, flush=True)
    if as_json:
        print(json.dumps(figures))
