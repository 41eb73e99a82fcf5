"""The job that a script in `experiments/` is given: its settings, devices, folder, data and models, all checked."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

import jax
from jaxtyping import PyTree

from wc_jax.arrays import Array, Params
from wc_jax.data.dataset import HELD_OUT, TRAIN, Split, TrainingSet
from wc_jax.models.spec import ModelSpec
from wc_jax.parallel import hosts
from wc_jax.parallel.pod import Pod
from wc_jax.training.config import DistillConfig, RunConfig
from wc_jax.training.feeding.batches import Batches, Metrics
from wc_jax.training.objectives.distill import Distillation, Frozen
from wc_jax.training.parameters import adapters
from wc_jax.training.parameters.merging import merged
from wc_jax.training.runs.run import Run

Config = TypeVar("Config", bound=RunConfig)
Spec = TypeVar("Spec")

Validate = Callable[[Params], Metrics]
"""A function that scores weights on held-out data."""


def held_out_split(data: TrainingSet) -> Split:
    """Returns the held-out split of `data`. If it has none, says so and returns the training split."""
    if data.manifest.parts[HELD_OUT]:
        return data.split(HELD_OUT)
    hosts.say("The data has no held-out match, so validation and samples are of training windows.")
    return data.split(TRAIN)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job(Generic[Config, Spec]):
    """Everything that a training loop needs, other than its update step."""

    config: Config
    spec: Spec  # The spec of the model that is trained.
    pod: Pod
    run: Run
    batches: Batches  # The training batches, indexed by step.
    held_out: Batches  # The `config.val_batches` batches of validation.
    prompt: Array | None = None
    base: Params = dataclasses.field(default_factory=dict)  # The model's frozen weights, already on the devices.
    stored_base: Params = dataclasses.field(default_factory=dict)  # The same on the host, unless they are made up.
    initial_state: Callable[[], PyTree]  # Returns the newest checkpoint that can be read, or else the state at step 0.
    save_bundle: Callable[[Path, Params], None]
    write_samples: Callable[[int, Params], None] | None = None  # Writes the sample video of a step.

    def validate_if_due(self, step: int, validate: Validate, params: Params) -> None:
        """Logs held-out scores and writes a sample video, each if it is due after `step` steps."""
        params = adapters.joined(self.base, params)
        if self.run.is_due(step, self.config.validate_every):
            self.run.log_validation(step, validate(params))
        if self.write_samples and self.run.is_due(step, getattr(self.config, "sample_every", 0)):
            self.write_samples(step, params)

    def export(self, params: Params) -> None:
        """Writes the finished model into the run's folder, with any adapters merged."""
        ordinary, factors = adapters.separated(adapters.union({} if self.stored_base else self.base, params))
        factors = jax.tree.map(self.pod.gather, factors)

        def save(folder: Path, whole: Params) -> None:
            self.save_bundle(folder, merged(adapters.union(self.stored_base, whole), factors))

        self.run.export(ordinary, save)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistillJob(Job[DistillConfig, ModelSpec]):
    """Stage 4's job. Its `batches` are the critic's."""

    distillation: Distillation
    frozen: Frozen  # Already sharded over the mesh.
    generator_batches: Batches
    score_rollouts: Validate
    compare: Callable[[Params], None]  # Sets the student that was scored last beside its parent and its teacher.

    def give_verdict(self, params: Params) -> None:
        """Says and shows whether the student is better than its parent, unless the run is without validation."""
        if self.config.validate_every:
            self.compare(adapters.joined(self.base, params))
