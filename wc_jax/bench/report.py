"""`wc-jax bench`: runs the benchmark's parts on a preset or a bundle, and prints what they found."""

import dataclasses
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax

from wc_jax.api.model import load
from wc_jax.bench import roofline, scripts, sessions, workload
from wc_jax.bench.measure import Figures, in_ms, measure
from wc_jax.bench.workload import Workload
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.autoencoders.wan import WanVae
from wc_jax.parallel import absent
from wc_jax.parallel.devices import DEVICES
from wc_jax.parallel.topology import Topology


class Choice(NamedTuple):
    """What is to be timed. The fields are options of `wc-jax bench`."""

    preset: str
    model: str | None
    clients: int
    precision: str | None
    fp8: bool


def timings(choice: Choice, parts: Sequence[str]) -> Iterator[Figures]:
    """Yields the figures of the benchmark's `parts` as they come."""
    preset, name, clients, precision, fp8 = choice
    yield {"preset": name or preset}
    if "training" in parts:  # First, because the scripts need the devices, which this process has not yet taken.
        yield from scripts.training_steps("" if name else preset)
    model = load(name or "doom") if name or preset == "doom" else None

    def on_device(fp8: bool) -> Workload:
        if model is None:
            work = workload.of_preset(preset, precision, fp8=fp8)
        else:
            work = Workload(*dataclasses.replace(model, fp8=fp8).client(), model.bundle.autoencoder)
        return jax.device_put(work.changed(clients, precision))

    yield from measure(on_device, parts, clients=clients, fp8=fp8)
    if "api" in parts:
        yield in_ms({"api_step": sessions.api_step_seconds(model, clients)}) if model else {"api_step_ms": None}


def floors(choice: Choice, devices: str) -> Iterator[Figures]:
    """Yields the roofline of a block on some absent `devices`, such as "h100" or "h100:4"."""
    preset, _, clients, precision, fp8 = choice
    topology = Topology.parse(f"{devices}:1" if devices.lower() in DEVICES else devices)
    absent.leave_accelerators_alone()
    shapes = workload.shapes_of_preset(preset, precision, fp8=fp8).changed(clients, precision)
    if preset == "paper":
        shapes = shapes.replace(autoencoder=Autoencoder(WanVae(), WanVae().param_shapes()))
    print("Compiling; the times are floors, and not measurements ...", file=sys.stderr, flush=True)
    yield {"preset": preset} | roofline.report(shapes, topology, clients)


def _rounded(value: object) -> object:
    """Rounds a positive float to four significant digits, and returns anything else as it is."""
    return round(value, 3 - math.floor(math.log10(value))) if isinstance(value, float) and value > 0 else value


def show(found: Iterable[Figures], *, as_json: bool) -> None:
    """Prints a table of the figures. With `as_json`, it goes to standard error, and one JSON object follows."""
    figures = {}
    for key, value in (row for some in found for row in some.items()):
        figures[key] = _rounded(value)
        text = "not run" if value is None else figures[key]
        print(f"{key:30}{text}", file=sys.stderr if as_json else None, flush=True)
    if as_json:
        print(json.dumps(figures))
