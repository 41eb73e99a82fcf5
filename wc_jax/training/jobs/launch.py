"""Where a training run takes place: on real devices and in a folder, or as a rehearsal that only compiles it."""

import contextlib
import dataclasses
from collections.abc import Callable

from wc_jax.data import dataset
from wc_jax.data.dataset import Split, TrainingSet
from wc_jax.parallel import hosts
from wc_jax.parallel.pod import Pod
from wc_jax.training.config import RunConfig
from wc_jax.training.runs.run import Rehearsal, Run, open_run


@dataclasses.dataclass(frozen=True)
class Launch:
    """The devices and the folder of a run."""

    pod: Pod
    workdir: str | None  # A rehearsal has none.

    @property
    def is_rehearsal(self) -> bool:
        """Whether the run is only compiled, for devices that this machine does not have."""
        return self.workdir is None

    def open_run(
        self, config: RunConfig, hash_inputs: Callable[[], dict[str, str]]
    ) -> contextlib.AbstractContextManager[Run]:
        """Returns a context that starts or resumes the run in `workdir`, or else yields a rehearsal."""
        if self.workdir is None:
            return contextlib.nullcontext(Rehearsal(config, self.pod))
        return open_run(self.workdir, config, self.pod, hash_inputs)


def held_out_split(data: TrainingSet) -> Split:
    """Returns the held-out split of `data`. If it has none, says so and returns the training split."""
    if data.manifest.parts[dataset.HELD_OUT]:
        return data.split(dataset.HELD_OUT)
    hosts.say("The data has no held-out match, so validation and samples are of training windows.")
    return data.split(dataset.TRAIN)
