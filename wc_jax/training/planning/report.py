"""Reports the memory, transfers and time of a plan or a rehearsal, for someone who is about to pay for devices."""

import collections
import math
from collections.abc import Iterator

import jax
from jaxtyping import PyTree

from wc_jax.errors import InputError
from wc_jax.parallel.absent import AbsentPod, ProgramCost
from wc_jax.parallel.devices import DEVICES, USABLE_MEMORY
from wc_jax.parallel.hlo import COLLECTIVES
from wc_jax.parallel.mesh import MeshShape
from wc_jax.training.config import RunConfig, StageConfig
from wc_jax.training.feeding.stand_ins import assumed_spec
from wc_jax.training.planning import cost
from wc_jax.training.planning.plan import Plan

UTILISATION = 0.4  # The fraction of the peak FLOP/s that a well-sharded transformer usually reaches.
_SHORTEST_STEP = 0.01  # The seconds that it takes to launch the few thousand kernels of any step.


def layout_line(shape: MeshShape, kind: str) -> str:
    """Returns a description of the mesh `shape` on devices of a `kind`."""
    return f"{shape.size} x {kind}, as data {shape.data} x fsdp {shape.fsdp} x sequence {shape.sequence}"


def choices_line(plan: Plan) -> str:
    """Returns the values that a plan has for the keys that a config may leave open."""
    gathering = f", gather_student {'on' if plan.gathers_student else 'off'}" if plan.spec.distilled else ""
    return f"The layout has accumulate {plan.config.accumulate}{gathering}."


def duration(seconds: float) -> str:
    """Returns a time in the unit that a person would use."""
    units = ("days", 86400), ("hours", 3600), ("minutes", 60), ("s", 1), ("ms", 1e-3)
    name, size = next((unit for unit in units if seconds >= unit[1]), units[-1])
    return f"{seconds / size:.3g} {name}"


def time_lines(plan: Plan, kind: str, utilisation: float = UTILISATION) -> Iterator[str]:
    """Yields lines that give a step's FLOPs and the run's hours, at that `utilisation` of the peak FLOP/s."""
    flops = cost.step_flops(plan.config, plan.spec)
    seconds = flops / plan.devices / DEVICES[kind].flops
    steps = plan.config.steps
    if seconds < _SHORTEST_STEP:
        yield f"A step is {flops / 1e9:,.0f} GFLOP, so little that launching its kernels takes longer."
        yield f"The run's {steps:,} steps take {duration(steps * _SHORTEST_STEP)} or more, after minutes of compiling."
        return
    yield f"A step is {flops / 1e12:,.0f} TFLOP: {duration(seconds)} at the peak rate."
    whole = duration(steps * seconds / utilisation)
    yield f"The run's {steps:,} steps take {whole} at {utilisation:.0%} of that rate."


def plan_lines(plan: Plan, kind: str, utilisation: float = UTILISATION) -> Iterator[str]:
    """Yields a table of the plan's memory on each device, followed by its `time_lines`."""
    config = plan.config
    yield f"{config.title}, batch {config.batch_size}, on {layout_line(plan.shape, kind)}. GB on each device:"
    rows = plan.state | {"= state": sum(plan.state.values())} | plan.step | {"= peak, estimated": plan.peak}
    for name, size in rows.items():
        yield f"  {name:28}{size / 1e9:8.2f}"
    yield choices_line(plan)
    yield from time_lines(plan, kind, utilisation)


def _weight_sizes(weights: PyTree) -> set[int]:
    """Returns the number of values in each weight, and in one layer of it."""
    return {math.prod(x.shape[start:]) for x in jax.tree.leaves(weights) for start in (0, 1)}


def _row(built: ProgramCost, weight_sizes: set[int], pod: AbsentPod) -> list[str]:
    """Returns a program's row of the table. A gather beyond one sample's devices is of samples, unless of a weight."""
    moved: dict[str, float] = collections.defaultdict(float)
    for transfer in built.transfers:
        moved[transfer.collective] += transfer.bytes
        is_weight = math.prod(transfer.whole.shape) in weight_sizes
        if transfer.collective == "all-gather" and transfer.devices > pod.shape.sequence and not is_weight:
            moved["samples"] += transfer.bytes
    sizes = [built.peak_bytes or 0, *(moved[name] for name in (COLLECTIVES[0], "samples", *COLLECTIVES[1:]))]
    seconds = f"{sum(x.seconds(pod.device) for x in built.kernels):.3f}" if pod.device.platform == "gpu" else ""
    return [
        built.name,
        *(f"{size / 1e9:.2f}" if size else "0" for size in sizes),
        seconds,
        "yes" if built.was_cached else "no",
    ]


def rehearsal_lines(pod: AbsentPod, weights: PyTree, plan: Plan | None) -> Iterator[str]:
    """Yields a table of the programs that were built. `weights` has the shapes of the model's weights."""
    kind = pod.topology.kind
    if extra := pod.topology.missing_compiler:
        names = ", ".join(dict.fromkeys(built.name for built in pod.built))
        yield f"Lowered for {layout_line(pod.shape, kind)}: {names}."
        yield f'They were not compiled, so memory and transfers are not known. That needs `pip install ".[{extra}]"`.'
        if plan:
            yield from plan_lines(plan, kind)
            verdict = "fits" if plan.peak <= plan.room else "does NOT fit"
            yield f"By this estimate it {verdict} the {plan.room / 1e9:.1f} GB that are usable."
        return
    exports = [built for built in pod.built if built.name == "export"]
    programs = [built for built in pod.built if built.name != "export"]
    programs += sorted(exports, key=lambda built: built.peak_bytes or 0)[-1:]
    header = ["Program", "Peak", COLLECTIVES[0], "(of samples)", *COLLECTIVES[1:], "Roofline (s)", "Cached"]
    rows = [header, *(_row(built, _weight_sizes(weights), pod) for built in programs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield f"Compiled for {layout_line(pod.shape, kind)}. GB held and received by each device in one call:"
    for name, *cells in rows:
        yield "  ".join(["", name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
    if plan:
        yield f"{choices_line(plan)} The plan's estimate of the peak is {plan.peak / 1e9:.2f} GB."
        yield from time_lines(plan, kind)


def require_compiled_fit(pod: AbsentPod) -> None:
    """Raises an error if the compiler has found a program too large for the devices."""
    largest = max(pod.built, key=lambda built: built.peak_bytes or 0)
    if largest.peak_bytes and largest.peak_bytes > pod.memory:
        raise InputError(
            f"--compile_for: the {largest.name} needs {largest.peak_bytes / 1e9:.1f} GB, and "
            f"{pod.memory / 1e9:.1f} are usable; `wc-jax plan` names a layout that fits"
        )


def print_plan(config: RunConfig, *, devices: int, kind: str, utilisation: float) -> None:
    """Prints what a stage needs on that many `devices` of a `kind`, and raises an error if it does not fit."""
    if not isinstance(config, StageConfig):
        raise InputError("--config: is not a stage of the generator; name one that is")
    plan = Plan.of(config, assumed_spec(config), devices, USABLE_MEMORY * DEVICES[kind].memory)
    print(*plan_lines(plan, kind, utilisation), sep="\n")
    plan.require_fit()
    print(f"It fits the {plan.room / 1e9:.1f} GB that are usable.")
