"""Sets up a stage of the generator: its data, starting weights and run. All are checked before anything is written."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from wc_jax.arrays import Params, tree_bytes
from wc_jax.data import loader
from wc_jax.data.dataset import TRAIN, TrainingSet
from wc_jax.errors import InputError
from wc_jax.models import presets
from wc_jax.models.extensions import field_channels
from wc_jax.models.gathering import cast_matrices
from wc_jax.models.inputs import without_padding
from wc_jax.models.spec import ModelConfig, ModelSpec
from wc_jax.parallel.pod import Pod
from wc_jax.training import config_files
from wc_jax.training.config import SYNTHETIC, DistillConfig, StageConfig
from wc_jax.training.feeding import sampling, stand_ins
from wc_jax.training.feeding.batches import Batches
from wc_jax.training.jobs.job import DistillJob, Job, held_out_split
from wc_jax.training.objectives import distill
from wc_jax.training.parameters import optimizer, warm_start
from wc_jax.training.parameters.adapters import Partition
from wc_jax.training.planning import cost
from wc_jax.training.planning.plan import Plan
from wc_jax.training.runs.run import open_run
from wc_jax.training.runs.validation import Rollouts
from wc_jax.weights import bundle, sources, tensors
from wc_jax.weights.bundle import Bundle

_STARTS_FROM = {1: (1,), 2: (1, 2), 3: (2, 3), 4: (3, 4)}
_ACCELERATOR_FLOPS = 100e12  # More than a small model reaches on any.


def load_parent(config: StageConfig, role: str, **options: Any) -> Bundle:
    """Returns the bundle that `config` names as its `init`, `teacher` or `critic`. `options` go to `sources.model`."""
    name = getattr(config, role)
    stages = _STARTS_FROM[config.stage] if role == "init" else (2,)
    if not name:
        raise InputError(f"config.{role}: no bundle is named; pass the `model` folder of a stage-{stages[0]} run")
    if role == "init":
        parent = warm_start.load_init(name, config.stage, has_scene=config.model.generator.ray_hidden > 0, **options)
    else:
        parent = bundle.load(sources.model(name, stages=("2", "2s"), **options))
    warm_start.require_stage(name, parent, role, stages)
    return parent


def _checked(config: StageConfig, role: str, parent: Bundle, data: TrainingSet) -> Bundle:
    """Returns the `parent` for `role`, or raises an error if its game or its autoencoder is not that of `data`."""
    name = getattr(config, role)
    if parent.spec.generator.control_hidden:  # A bare backbone knows no game.
        parent.require_game(f"config.{role}: {name}", data.manifest.game, config.data)
    if config.data != SYNTHETIC and parent.autoencoder.fingerprint != data.manifest.autoencoder_hash:
        raise InputError(
            f"config.{role}: {name} has another autoencoder than {config.data}; "
            f"prepare the data with `--autoencoder {name}`, or name a bundle that was trained on it"
        )
    return parent


def _stand_in(spec: ModelSpec, data: TrainingSet, params: Params) -> Bundle:
    """Returns a bundle with a made-up prompt. The modules that `params` lacks will be initialised at random."""
    return Bundle(spec, params, data.autoencoder, stand_ins.prompt(spec.generator))


def _assumed(config: StageConfig, role: str, spec: ModelSpec) -> ModelSpec:
    """Returns the spec that a rehearsal assumes for a teacher or a critic: the real one, if that is known."""
    name = getattr(config, role)
    model: ModelConfig = spec
    if bundle.is_bundle(name):
        model = load_parent(config, role).spec
    elif name == config_files.published("2"):
        generator = dataclasses.replace(spec.generator, signal_hidden=0, ray_hidden=0)
        model = dataclasses.replace(presets.PAPER_NOSCENE, generator=generator)
    return dataclasses.replace(spec, stage=2, generator=model.generator, conditioning=model.conditioning)


def _parents(
    config: StageConfig, spec: ModelSpec, data: TrainingSet, init: Bundle | None, *, rehearsal: bool
) -> dict[str, Bundle]:
    """Returns the starting bundles by role. A rehearsal has only their shapes, and synthetic data needs none."""
    roles = {}
    trains_part = config.lora.rank or config.frozen
    if config.init or trains_part or spec.distilled or not spec.generator.from_scratch or spec.generator.text_dim:
        roles["init"] = spec
    if isinstance(config, DistillConfig):
        for role in ("teacher", "critic") if config.critic else ("teacher",):
            roles[role] = _assumed(config, role, spec) if rehearsal else dataclasses.replace(spec, stage=2)
    parents = {}
    for role, assumed in roles.items():
        if rehearsal:
            parents[role] = _stand_in(assumed, data, assumed.param_shapes())
        elif config.data == SYNTHETIC and not getattr(config, role):
            parents[role] = _stand_in(assumed, data, {})
        else:
            parents[role] = _checked(config, role, init if init and role == "init" else load_parent(config, role), data)
        if role == "init":
            warm_start.require_sizes(config.init, parents[role], spec)
    return parents


def _hash_inputs(config: StageConfig, data: TrainingSet, parents: dict[str, Bundle]) -> dict[str, str]:
    """Returns the hashes of the data, the starting bundles and the field's channels, which a resumed run must match."""
    digests = {role: parent.digest for role, parent in parents.items()}
    if isinstance(config, DistillConfig):
        digests.setdefault("critic", digests["teacher"])
    return data.hashes | digests | field_channels.fingerprints(config.model.generator.field_channels)


def _on_devices(pod: Pod, parent: Bundle, seed: int, choose: Callable[[Params], Params]) -> Params:
    """Places the weights that `choose` takes of a `parent`, with matrices in the type of their products.

    They are cast one by one on the host. A parent without weights, as on synthetic data, gets random ones.
    """
    dtype = parent.spec.generator.dtype

    def random_weights() -> Params:
        return cast_matrices(choose(warm_start.fill(parent.spec, seed, {})), dtype)

    if not parent.params:
        return pod.jit(random_weights, layout=None)()
    chosen = choose(parent.params)
    narrow = jax.eval_shape(functools.partial(cast_matrices, dtype=dtype), chosen)
    return pod.place(jax.tree.map(lambda x, like: tensors.cast(x, like.dtype), chosen, narrow))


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
    parents = _parents(config, spec, data, init, rehearsal=workdir is None)
    plan = Plan.of(config, spec, pod.mesh.size, pod.memory)
    if workdir:  # A rehearsal asks the compiler.
        plan.require_fit()
    config = plan.config
    gather = plan.gathers_student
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
    rollouts = Rollouts(
        config, spec, pod, held_out=held_out, autoencoder=data.autoencoder, prompt=prompt, gather_weights=gather
    )

    with open_run(workdir, config, pod, functools.partial(_hash_inputs, config, data, parents)) as run:

        def save_bundle(folder: Path, params: Params) -> None:
            earlier = (parent.provenance.get("trained_on", ()) for parent in parents.values())
            trained_on = sorted(set(data.manifest.trained_on).union(*earlier))
            provenance = run.provenance | {"frames": config.last_frames, "trained_on": trained_on}
            state = init.state if init.spec.game.as_learnt() == spec.game.as_learnt() else None  # It knows its maps.
            bundle.save(folder, Bundle(spec, params, data.autoencoder, init.prompt, provenance, state))

        run.step_flops = cost.step_flops(config, spec)
        run.model_bytes = tree_bytes((shapes, data.autoencoder.config.param_shapes()))
        common: dict = {
            "config": config,
            "spec": spec,
            "pod": pod,
            "run": run,
            "batches": run.training_batches(source, new_shapes=sampling.first_of_each_kind(config, config.steps)),
            "held_out": held_out,
            "prompt": prompt,
            "base": _on_devices(pod, init, config.seed, part.base) if part.frozen else {},
            "stored_base": part.base(init.params),
            "save_bundle": save_bundle,
            "write_samples": functools.partial(rollouts.write_video, run),
        }
        if not isinstance(config, DistillConfig):

            def initial_state(inherited: Params) -> optimizer.TrainState:
                filled = warm_start.fill(spec, config.seed, inherited)
                return optimizer.initial_state(config, part.trained(filled, config.seed))

            yield Job(**common, initial_state=functools.partial(run.state, initial_state, part.rest(init.params)))
            return

        teacher = parents["teacher"]
        critic = parents.get("critic", teacher)
        critic_part = Partition.of(config, critic.spec.param_shapes(), critic.params)
        frozen = distill.Frozen(_on_devices(pod, teacher, config.seed, dict), common["base"])
        if critic_part.frozen:
            own_base = {} if critic is teacher else _on_devices(pod, critic, config.seed, critic_part.base)
            frozen = frozen._replace(critic=own_base)

        def initial_states(student: Params, critic_params: Params) -> distill.DistillState:
            filled = (
                part.trained(warm_start.fill(spec, config.seed, student), config.seed),
                critic_part.trained(warm_start.fill(critic.spec, config.seed, critic_params), config.seed + 1),
            )
            return distill.initial_state(config, *filled)

        updates = config.generator_updates
        yield DistillJob(
            **common,
            initial_state=functools.partial(
                run.state, initial_states, part.rest(init.params), critic_part.rest(critic.params)
            ),
            distillation=distill.Distillation.of_generators(
                config, spec, teacher.spec, critic.spec, prompt, gather_student=gather
            ),
            frozen=frozen,
            generator_batches=run.training_batches(
                sampling.stage_batches(config, data, rows, updates),
                every=config.generator_every,
                new_shapes=sampling.first_of_each_kind(config, updates),
            ),
            score_rollouts=rollouts.scores,
        )
