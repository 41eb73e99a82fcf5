"""Estimates from its shapes whether a stage fits in the memory of some devices. Nothing is allocated."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from wc_jax.arrays import tree_bytes
from wc_jax.errors import InputError
from wc_jax.models.gathering import cast_matrices
from wc_jax.models.spec import ModelSpec
from wc_jax.parallel.devices import DEVICES, USABLE_MEMORY
from wc_jax.parallel.mesh import MeshShape, shardings
from wc_jax.training.config import DistillConfig, StageConfig
from wc_jax.training.objectives import distill
from wc_jax.training.parameters import optimizer
from wc_jax.training.parameters.adapters import Partition, joined
from wc_jax.training.planning import cost

_MAX_DEVICES = 4096
_GATHERING: tuple[Literal["on", "off"], ...] = "on", "off"
_MARGIN = 1.15  # The estimate is good to this factor, so a layout is chosen only if it leaves as much room.


def _bytes_per_device(tree: PyTree, shape: MeshShape) -> int:
    layouts = shardings(tree, shape.abstract_mesh)
    sizes = jax.tree.map(lambda x, s: math.prod(s.shard_shape(x.shape)) * x.dtype.itemsize, tree, layouts)
    return sum(jax.tree.leaves(sizes))


def _state_shapes(config: StageConfig, spec: ModelSpec) -> dict[str, PyTree]:
    """Returns all that stays on the devices between steps. Teacher and critic count as having the student's size."""
    shapes = spec.param_shapes()
    part = Partition.of(config, shapes, {})
    params = jax.eval_shape(functools.partial(part.trained, seed=0), shapes)
    narrow = jax.eval_shape(functools.partial(cast_matrices, dtype=spec.generator.dtype), shapes)
    others: dict[str, PyTree] = {"frozen weights": part.base(narrow)} if part.frozen else {}
    if isinstance(config, DistillConfig):
        both = jax.eval_shape(lambda s, c: distill.initial_state(config, s, c), params, params)
        state = both.student
        others |= {
            "critic and its optimizer": (both.critic, part.base(narrow) if config.critic else {}),
            "teacher": narrow,
        }
    else:
        state = jax.eval_shape(lambda p: optimizer.initial_state(config, p), params)
    return {"weights": state.params, "optimizer": state.opt_state, "EMA": state.ema, **others}


def _microbatches(config: StageConfig, rows: int) -> list[int]:
    """Returns the numbers of parts into which a device can split its `rows` of a batch."""
    samples = config.batch_size // config.model.generator.views
    return [parts for parts in range(1, rows + 1) if rows % parts == samples % parts == 0]


def _choices(config: StageConfig, devices: int) -> list[StageConfig]:
    """Returns `config` with each value of the keys that it leaves open, from the fastest to the smallest."""
    rows = config.batch_size * config.mesh_shape(devices).sequence // devices
    counts = [config.accumulate] if config.accumulate else _microbatches(config, rows)
    if isinstance(config, DistillConfig) and config.gather_student == "auto":
        return [dataclasses.replace(config, gather_student=x, accumulate=n) for x in _GATHERING for n in counts]
    return [dataclasses.replace(config, accumulate=count) for count in counts]


@dataclasses.dataclass(frozen=True)
class Plan:
    """The memory that a stage needs on `devices` devices, each of which has `room` usable bytes."""

    config: StageConfig
    spec: ModelSpec
    devices: int
    room: float
    _state: dict[str, PyTree]

    @classmethod
    def of(cls, config: StageConfig, spec: ModelSpec, devices: int, room: float) -> "Plan":
        """Returns the plan of a stage, whose `config` has a value for `accumulate` and `gather_student`.

        What the given one leaves open is chosen here, for `wc-jax plan`, a rehearsal and a run alike. That is the
        fastest layout that fits, or else the smallest.
        """
        state = _state_shapes(config, spec)
        plans = [cls(choice, spec, devices, room, state) for choice in _choices(config, devices)]
        return next((plan for plan in plans if _MARGIN * plan.peak <= room), plans[-1])

    @property
    def shape(self) -> MeshShape:
        """The shape of the run's mesh."""
        return self.config.mesh_shape(self.devices)

    @property
    def state(self) -> dict[str, float]:
        """The bytes that each device holds between steps, by part. They are exact."""
        return {name: _bytes_per_device(tree, self.shape) for name, tree in self._state.items()}

    @property
    def peak(self) -> float:
        """An estimate of the most bytes that a device holds during a step."""
        return sum(self.state.values()) + sum(self.step.values())

    @property
    def gathers_student(self) -> bool:
        """Whether stage 4 gives each device a whole copy of the student for its rollouts."""
        return isinstance(self.config, DistillConfig) and self.config.gather_student == "on"

    @property
    def step(self) -> dict[str, float]:
        """An estimate of the bytes that a step adds on each device at its peak, by part."""
        config = self.config
        spec = self.spec
        shape = self.shape
        whole_model = joined(self._state.get("frozen weights", {}), self._state["weights"])
        weights = jax.eval_shape(lambda p: cast_matrices(p, spec.generator.dtype), whole_model)
        layers = tree_bytes(weights["blocks"])
        # A device gathers the weights outside the layers and those of two layers, and holds their gradients too.
        gathered = 2 * (tree_bytes(weights) - layers + 2 * layers / spec.generator.layers)
        rows = config.batch_size * shape.sequence // self.devices
        samples = rows // config.accumulate / shape.sequence
        windows = rows * config.loaded_frames * math.prod(spec.latent_shape) * 4
        common = {
            "gradients": self.state["weights"] * (2 if config.accumulate > 1 else 1),
            "gathered weights": gathered if shape.data < shape.size else 0,
            "batch and noise": windows * (5 + (len(spec.schedule.steps) if spec.distilled else 0)),
        }
        passes = [(1.0, cost.gradient_pass(config))] if isinstance(config, DistillConfig) else cost.flow_passes(config)
        phases = [self._activations(work, samples) for _, work in passes]
        if self.gathers_student:
            whole: dict[str, float] = {"the whole student": tree_bytes(weights)}
            # XLA does not reuse the cache's memory, and the gathered student is kept for any further microbatch.
            common["the rollout's KV cache"] = self._keys_and_values(config.frames, samples)
            phases = [*(phase | (whole if config.accumulate > 1 else {}) for phase in phases), whole]
        return common | max(phases, key=lambda parts: sum(parts.values()))

    def _keys_and_values(self, frames: int, samples: float) -> float:
        """Returns the bytes of a KV cache of `frames` latent frames for that many `samples`."""
        c = self.spec.generator
        return 2 * c.layers * samples * frames * math.prod(self.spec.token_grid) * c.dim * jnp.dtype(c.dtype).itemsize

    def _activations(self, work: cost.Pass, samples: float) -> dict[str, float]:
        """Returns the bytes of a pass's activations, by part. The factors fit fused attention under XLA on a GPU."""
        c = self.spec.generator
        tokens = samples * math.prod(self.spec.token_grid)  # A device's tokens in each frame.
        narrow = jnp.dtype(c.dtype).itemsize
        working = c.dim * (8 * 4 + 12 * narrow) + 4 * c.ffn_dim * narrow  # Bytes for each token.
        kept = {"nothing": 0, "attention": c.dim * narrow, "products": (7 * c.dim + c.ffn_dim) * narrow}[c.remat_keeps]
        longest = max(work.context, work.frames - work.context)
        return {
            "saved activations": c.layers * work.frames * tokens * (c.dim * 4 + kept if c.remat else working),
            "context keys and values": 2 * self._keys_and_values(work.context, samples),  # With their gradients.
            "one layer at work": longest * tokens * working,
        }

    def _alternatives(self) -> Iterator[tuple[str, "Plan"]]:
        """Yields other layouts of the same run, from the fewest devices up, each with the words that describe it."""
        config = self.config
        heads = self.spec.generator.heads
        counts = (n for n in range(self.devices, _MAX_DEVICES + 1) if config.batch_size * heads % n == 0)
        for count in counts:
            for sequence in (n for n in range(1, heads + 1) if heads % n == 0 and count % n == 0):
                rows, left = divmod(config.batch_size * sequence, count)
                for parts in () if left else _microbatches(config, rows):
                    changed = dataclasses.replace(config, fsdp=0, sequence=sequence, accumulate=parts)
                    now = {"fsdp": config.fsdp, "sequence": config.sequence or 1, "accumulate": config.accumulate}
                    options = [f"--config.{key}={new}" for key in now if (new := getattr(changed, key)) != now[key]]
                    words = [f"on {count} devices"] * (count != self.devices) + ["with"] * bool(options) + options
                    yield " ".join(words), dataclasses.replace(self, config=changed, devices=count)

    def require_fit(self) -> None:
        """Raises an error that names a layout or a device that fits, unless this one does."""
        peak = self.peak
        if peak <= self.room:
            return
        layout = next((words for words, other in self._alternatives() if other.peak <= self.room), None)
        device = next((f"on {name}s" for name, x in DEVICES.items() if peak <= USABLE_MEMORY * x.memory), None)
        remedies = ", or ".join(filter(None, (layout, device)))
        raise InputError(
            f"--config: a step needs {peak / 1e9:.1f} GB on each device, and does not fit the {self.room / 1e9:.1f} "
            + (f"usable; it would {remedies}" if remedies else "usable; lower --config.frames")
        )
