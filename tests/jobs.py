"""The scripts' own steps and loops, run on models and batches that a test supplies."""

import itertools

import jax

from wc_jax.cli.experiment import script
from wc_jax.parallel.pod import Pod
from wc_jax.training.jobs.job import DistillJob, Job
from wc_jax.training.objectives import distill
from wc_jax.training.parameters import optimizer
from wc_jax.training.runs.run import Run


class WatchedRun(Run):
    """Keeps each step's metrics and state in memory."""

    def __init__(self, config, devices):
        shape = config.mesh_shape(devices)
        super().__init__(config, Pod.of_devices(jax.devices()[:devices], shape))
        self.metrics = []
        self.states = []

    def is_due(self, step, every):
        return False

    def log(self, step, metrics):
        self.metrics.append({key: float(value) for key, value in metrics.items()})

    def save_if_due(self, step, state):
        self.states.append(jax.tree.map(lambda x: jax.device_get(x).copy(), state))


def _common(run, batch_at):
    return {
        "config": run.config,
        "spec": None,
        "pod": run.pod,
        "run": run,
        "batches": run.training_batches(lambda start: map(batch_at, itertools.count(start))),
        "held_out": None,
        "save_bundle": None,
    }


def minimise(config, objective, params, batch_at, devices=1):
    run = WatchedRun(config, devices)
    state = run.state(lambda p: optimizer.initial_state(config, p), params)
    script(1)["minimise"](objective, Job(**_common(run, batch_at), initial_state=lambda: state))
    return run


def distil(distillation, student, teacher, batch_at, devices=1, critic=None):
    """By default the critic starts as the teacher. `batch_at` gives the batch of a step."""
    config = distillation.config
    run = WatchedRun(config, devices)
    state = run.state(lambda s, c: distill.initial_state(config, s, c), student, critic or teacher)
    common = _common(run, batch_at)
    job = DistillJob(
        **common,
        initial_state=lambda: state,
        distillation=distillation,
        frozen=distill.Frozen(run.pod.place(teacher)),
        generator_batches=common["batches"],
        score_rollouts=None,
        compare=lambda _: None,
    )
    script(4)["train"](job)
    return run
