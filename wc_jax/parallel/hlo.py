"""Reads a compiled program's transfers and roofline time, for one call on one device, from its optimised HLO text."""

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from wc_jax.parallel.devices import Device

COLLECTIVES = "all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute"

_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_NO_WORK = "parameter", "get-tuple-element", "tuple", "bitcast", "constant", "after-all", "opt-barrier"
_READS_PART = "dynamic-slice", "slice", "gather"
_UPDATES_PART = {"dynamic-update-slice": 1, "scatter": 2}  # With the operand that is the update.
_MOVES = (
    *_NO_WORK,
    *_READS_PART,
    *_UPDATES_PART,
    "fusion",
    "copy",
    "transpose",
    "reshape",
    "concatenate",
    "pad",
    "convert",
)
_FEW = 256
_COST_OF_TYPE = {"f32": 2.0, "f8e4m3fn": 0.5}  # Relative to bfloat16. float32 products run as TensorFloat-32.
_ATTENTION_PRODUCTS = {False: 2, True: 5}  # Matrix products in the forward and in the backward kernel.


class Array(NamedTuple):
    """The type, shape and size of an array in HLO."""

    dtype: str
    shape: tuple[int, ...]
    bytes: int


def _arrays(text: str) -> list[Array]:
    found = []
    for dtype, bits, sides in _ARRAY.findall(text):
        shape = tuple(int(side) for side in sides.split(",") if side)
        found.append(Array(dtype, shape, math.prod(shape) * int(bits or 8) // 8))
    return found


class Instruction(NamedTuple):
    """One line of HLO. Its `operands` are the names of other instructions, and `attributes` is unparsed text."""

    name: str
    results: list[Array]
    operation: str
    operands: list[str]
    attributes: str

    @property
    def bytes(self) -> int:
        """The total size of its results."""
        return sum(array.bytes for array in self.results)

    def find(self, pattern: str) -> str:
        """Returns the first group of `pattern` in the attributes, or an empty string."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""


Computation = dict[str, Instruction]


class Transfer(NamedTuple):
    """One array that a collective moves."""

    collective: str
    whole: Array  # The array after it is gathered, or before it is scattered.
    devices: int  # The number of devices that take part.
    times: float  # How often it is moved in one call of the program.

    @property
    def bytes(self) -> float:
        """The bytes that a device receives. An all-reduce is a reduce-scatter and an all-gather."""
        share = 1 if self.collective == "collective-permute" else 1 - 1 / self.devices
        return self.times * self.whole.bytes * share * (2 if self.collective == "all-reduce" else 1)


class Kernel(NamedTuple):
    """The work of one GPU kernel."""

    name: str
    kind: Literal["products", "attention", "copy", "elementwise"]
    flops: float  # As many of bfloat16 as take the same time.
    traffic: int  # The bytes that it reads and writes.
    times: float  # How often it runs in one call of the program.
    sizes: list[int]  # The number of values in each of its results, and then of its operands.
    is_int8: bool  # Its `flops` are then as counted, because devices differ in what they gain.

    def seconds(self, device: Device) -> float:
        """Returns the time of all its runs, at the peak of arithmetic or of memory."""
        rate = device.flops * (device.int8 if self.is_int8 else 1)
        return self.times * max(self.flops / rate, self.traffic / device.bandwidth)


@dataclasses.dataclass(frozen=True)
class Module:
    """A parsed HLO module, with its computations by name."""

    computations: dict[str, Computation]
    entry: str
    devices: int
    unknown_trips: float  # The trip count that is assumed for a loop whose length depends on data.
    shares: Mapping[str, float]  # By the name of its scope, the share of calls in which an `at_most_once` loop runs.

    @classmethod
    def parse(
        cls, text: str, *, devices: int, unknown_trips: float = 1.0, shares: Mapping[str, float] | None = None
    ) -> "Module":
        """Parses the HLO `text` of a program that was compiled for that many `devices`."""
        computations: dict[str, Computation] = collections.defaultdict(dict)
        entry = current = ""
        for line in text.splitlines():
            if header := _HEADER.match(line):
                current = header[2]
                entry = current if header[1] else entry
            elif found := _INSTRUCTION.match(line):
                name, results, operation, rest = found.groups()
                operands = re.findall(r"%([\w.\-]+)", rest.partition(")")[0])
                computations[current][name] = Instruction(name, _arrays(results), operation, operands, rest)
        return cls(dict(computations), entry, devices, unknown_trips, shares or {})

    def _executed(self, name: str, times: float = 1.0) -> Iterator[tuple[Instruction, Computation, float]]:
        """Yields each instruction that does work, and how often it runs. A conditional takes its longest branch."""
        computation = self.computations[name]
        for instruction in computation.values():
            operation = instruction.operation
            if operation == "while":
                scope = instruction.find(r'([^/"]*)/at_most_once/while"')
                unknown = self.shares.get(scope, 1) if scope else self.unknown_trips
                trips = float(instruction.find(r'known_trip_count":\{"n":"(\d+)"') or unknown)
                yield from self._executed(instruction.find(r"body=%?([\w.\-]+)"), times * trips)
            elif operation == "conditional":
                named = instruction.find(r"(branch_computations=\{[^}]*|true_computation=.*false_computation=\S+)")
                branches = (list(self._executed(branch, times)) for branch in re.findall(r"%([\w.\-]+)", named))
                yield from max(branches, key=len)
            elif operation == "call" or (operation.endswith("-start") and "calls=" in instruction.attributes):
                yield from self._executed(instruction.find(r"(?:to_apply|calls)=%?([\w.\-]+)"), times)
            elif operation not in _NO_WORK and not operation.endswith("-done"):
                yield instruction, computation, times

    def _fused(self, instruction: Instruction) -> Iterator[tuple[Instruction, Computation]]:
        """Yields the instructions inside a fusion, at any depth."""
        if instruction.operation == "fusion":
            computation = self.computations[instruction.find(r"calls=%?([\w.\-]+)")]
            for inner in computation.values():
                yield inner, computation
                yield from self._fused(inner)

    def _group_size(self, instruction: Instruction) -> int:
        """Returns the number of devices in each replica group of a collective."""
        if size := instruction.find(r"replica_groups=\[\d+,(\d+)\]"):
            return int(size)
        if members := instruction.find(r"replica_groups=\{\{([\d,]+)\}"):
            return len(members.split(","))
        if mesh := instruction.find(r"replica_groups=(mesh\[.*?\{[^}]*\})"):
            sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh))
            axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh.rpartition("{")[2])
            return math.prod(int(part or sizes[axis]) for axis, part in axes)
        return self.devices

    def transfers(self) -> Iterator[Transfer]:
        """Yields each array that a collective moves in one call of the program."""
        for outer, around, times in self._executed(self.entry):
            for instruction, computation in [(outer, around), *self._fused(outer)]:
                collective = instruction.operation.removesuffix("-start")
                if collective not in COLLECTIVES:
                    continue
                devices = self._group_size(instruction)
                arrays = [computation[name].results[0] for name in instruction.operands]
                if collective == "all-gather":
                    arrays = [array for array in instruction.results if array.shape][-len(arrays) :]
                for array in arrays:
                    yield Transfer(collective, array, devices, times)

    def _flops(self, instruction: Instruction, computation: Computation) -> tuple[float, str]:
        """Returns the work of a matrix product, a convolution or an attention kernel, and the type of its inputs."""
        target = instruction.find(r'custom_call_target="([^"]*)"')
        if instruction.operation != "dot" and not re.search("cublas|conv|fmha", target):
            return 0.0, ""
        left, right = (computation[name].results[0] for name in instruction.operands[:2])
        results = math.prod(instruction.results[0].shape)
        if "fmha" in target:
            keys = int(instruction.find(r"keys_(\d+)") or right.shape[1])
            return 2 * math.prod(left.shape) * keys * _ATTENTION_PRODUCTS["Backward" in target], left.dtype
        if "conv" in target:
            outputs = right.shape[instruction.find(r"dim_labels=\w+_(\w+)->").index("o")]
            return (2 * results * math.prod(right.shape) / outputs if "Forward" in target else 0.0), left.dtype
        contracted = re.findall(r"\d+", instruction.find(r'lhs_contracting_dim\w*(?:=\{|":\[)([^}\]]*)'))
        return 2 * results * math.prod(left.shape[int(axis)] for axis in contracted), left.dtype

    def _traffic(self, instruction: Instruction, computation: Computation) -> int:
        """Returns the bytes that a kernel reads and writes. A slice or an update touches only its own part."""
        if instruction.operation in _READS_PART:
            return 2 * instruction.bytes
        if instruction.operation in _UPDATES_PART:
            return 2 * computation[instruction.operands[_UPDATES_PART[instruction.operation]]].bytes
        if keys := instruction.find(r'fmhaSoftmax".*keys_(\d+)'):
            queries, cached = (computation[name].results[0] for name in instruction.operands[:2])
            return 2 * queries.bytes + 2 * cached.bytes * int(keys) // cached.shape[1]
        if instruction.operation != "fusion":
            written = instruction.results[0].bytes if instruction.operation == "custom-call" else instruction.bytes
            return written + sum(computation[name].bytes for name in instruction.operands)
        inner = self.computations[instruction.find(r"calls=%?([\w.\-]+)")]

        def read(name: str) -> int:
            total = 0
            for user in (user for user in inner.values() if name in user.operands):
                if user.operation == "bitcast":
                    total += read(user.name)
                elif user.operation in _READS_PART:
                    total += user.bytes
                elif not (user.operation in _UPDATES_PART and user.operands[0] == name):
                    total += inner[name].bytes
            return min(total, inner[name].bytes)

        updates = [x for x in inner.values() if x.operation in _UPDATES_PART]
        written = instruction.bytes - sum(
            x.bytes - inner[x.operands[_UPDATES_PART[x.operation]]].bytes for x in updates
        )
        return max(written, 0) + sum(read(x.name) for x in inner.values() if x.operation == "parameter")

    def kernels(self) -> Iterator[Kernel]:
        """Yields the kernels of one call of the program, other than its collectives."""
        for instruction, computation, times in self._executed(self.entry):
            if instruction.operation.startswith(COLLECTIVES):
                continue
            parts = [(instruction, computation), *self._fused(instruction)]
            work = list(itertools.starmap(self._flops, parts))
            flops = sum(count * _COST_OF_TYPE.get(dtype, 1) for count, dtype in work)
            is_int8 = any(dtype == "s8" for _, dtype in work)
            # Arithmetic on a few indices, and filling with a constant, do not make a copy anything else.
            large = (x for x, _ in parts if x.results and math.prod(x.results[0].shape) > _FEW)
            kind: Any = "copy" if all(x.operation in (*_MOVES, "broadcast") for x in large) else "elementwise"
            if flops:
                kind = "attention" if "fmha" in instruction.attributes else "products"
            arrays = (x for name in (instruction.name, *instruction.operands) for x in computation[name].results)
            sizes = [math.prod(array.shape) for array in arrays]
            yield Kernel(instruction.name, kind, flops, self._traffic(instruction, computation), times, sizes, is_int8)
