"""Sets up a stage of the generator: its data, starting weights and run. All are checked before anything is written."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import jax

from wc_jax.arrays import Params, tree_bytes
from wc_jax.data import loader
from wc_jax.data.dataset import TRAIN, TrainingSet
from wc_jax.models.extensions import field_channels
from wc_jax.models.inputs import without_padding
from wc_jax.models.spec import ModelSpec
from wc_jax.parallel.pod import Pod
from wc_jax.training.config import DistillConfig, StageConfig
from wc_jax.training.feeding import sampling
from wc_jax.training.feeding.batches import Batches
from wc_jax.training.jobs.distill_job import Student, distill_job
from wc_jax.training.jobs.job import Job, held_out_split
from wc_jax.training.jobs.parents import load_parents, on_devices
from wc_jax.training.parameters import optimizer, warm_start
from wc_jax.training.parameters.adapters import Partition
from wc_jax.training.planning import cost
from wc_jax.training.planning.plan import Plan
from wc_jax.training.runs import samples
from wc_jax.training.runs.run import open_run
from wc_jax.weights import bundle
from wc_jax.weights.bundle import Bundle

_ACCELERATOR_FLOPS = 100e12  # More than a small model reaches on any.


def _hash_inputs(config: StageConfig, data: TrainingSet, parents: dict[str, Bundle]) -> dict[str, str]:
    """Returns the hashes of the data, the starting bundles and the field's channels, which a resumed run must match."""
    digests = {role: parent.digest for role, parent in parents.items()}
    if isinstance(config, DistillConfig):
        digests.setdefault("critic", digests["teacher"])
    return data.hashes | digests | field_channels.fingerprints(config.model.generator.field_channels)


def _loader_workers(config: StageConfig, spec: ModelSpec) -> int:
    """Returns the processes that load batches. Only a small model on an accelerator outruns the threads of one."""
    if jax.default_backend() == "cpu" or spec.distilled:  # Rollouts are slow at any size.
        return 0
    flops_per_example = cost.step_flops(config, spec) / config.batch_size
    return loader.workers_for(jax.local_device_count() * _ACCELERATOR_FLOPS / flops_per_example)


@contextlib.contextmanager
def open_job(
    config: StageConfig, pod: Pod, workdir: str | None, data: TrainingSet, init: Bundle | None
) -> Iterator[Job]:
    """Starts or resumes a stage, and yields its job. In stage 4 that is a `DistillJob`.

    Without a `workdir` it is a rehearsal. `init` is the bundle that the config names so, if it has been loaded.
    """
    spec = config.spec(data.manifest.game, data.autoencoder.config)
    parents = load_parents(config, spec, data, init, rehearsal=workdir is None)
    plan = Plan.of(config, spec, pod.mesh.size, pod.memory)
    if workdir:  # A rehearsal asks the compiler.
        plan.require_fit()
    config = plan.config
    init = parents.get("init") or Bundle(spec, {}, data.autoencoder)
    if spec.generator.map_cells or spec.conditioning.ray_anchor == "extent":
        # Weights that have been trained keep their meaning, whatever data they meet now.
        extents = init.spec.extents or data.split(TRAIN).index.extents(len(spec.game.maps))
        spec = dataclasses.replace(spec, extents=extents)
    shapes = spec.param_shapes()
    part = Partition.of(config, shapes, init.params)
    prompt = without_padding(init.prompt)
    rows = pod.own_rows(config.batch_size)
    workers = _loader_workers(config, spec)
    source = sampling.stage_batches(config, data, rows, config.steps, stream=int(spec.distilled), workers=workers)
    held_out = Batches(pod, sampling.held_out_batches(config, held_out_split(data), rows), config.batch_size)
    viewer = samples.Viewer(pod, data.autoencoder, held_out)
    generator = samples.generator(config, spec, pod, prompt, gather=plan.gathers_student)

    with open_run(workdir, config, pod, functools.partial(_hash_inputs, config, data, parents)) as run:

        def save_bundle(folder: Path, params: Params) -> None:
            earlier = (parent.provenance.get("trained_on", ()) for parent in parents.values())
            trained_on = sorted(set(data.manifest.trained_on).union(*earlier))
            provenance = run.provenance | {"frames": config.last_frames, "trained_on": trained_on}
            state = init.state if init.spec.game.as_learnt() == spec.game.as_learnt() else None  # It knows its maps.
            bundle.save(folder, Bundle(spec, params, data.autoencoder, init.prompt, provenance, state))

        run.step_flops = cost.step_flops(config, spec)
        run.model_bytes = tree_bytes((shapes, data.autoencoder.config.param_shapes()))

        def initial_weights(inherited: Params) -> Params:
            return part.trained(warm_start.fill(spec, config.seed, inherited), config.seed)

        def initial_state(inherited: Params) -> optimizer.TrainState:
            return optimizer.initial_state(config, initial_weights(inherited))

        job = Job(
            config=config,
            spec=spec,
            pod=pod,
            run=run,
            batches=run.training_batches(source, new_shapes=sampling.first_of_each_kind(config, config.steps)),
            held_out=held_out,
            prompt=prompt,
            base=on_devices(pod, init, config.seed, part.base) if part.frozen else {},
            stored_base=part.base(init.params),
            initial_state=functools.partial(run.state, initial_state, part.rest(init.params)),
            save_bundle=save_bundle,
            write_samples=lambda step, params: viewer.write_video(run, spec, step, generator(params)),
        )
        student = Student(part.rest(init.params), initial_weights, generator, is_gathered=plan.gathers_student)
        yield distill_job(job, student, parents, data, viewer) if spec.distilled else job
