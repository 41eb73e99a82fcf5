"""Adds to a stage's job what only stage 4 has: the teacher, the critic, the scores of rollouts and the verdict."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

from wc_jax.arrays import Params
from wc_jax.data.dataset import TrainingSet
from wc_jax.training.feeding import sampling
from wc_jax.training.jobs.job import DistillJob, Job
from wc_jax.training.jobs.parents import on_devices
from wc_jax.training.objectives import distill
from wc_jax.training.parameters import warm_start
from wc_jax.training.parameters.adapters import Partition, joined
from wc_jax.training.runs import samples, verdict
from wc_jax.training.runs.validation import STILL_SECONDS, Validation
from wc_jax.weights.bundle import Bundle


class Student(NamedTuple):
    """How the student begins, and how it generates."""

    inherited: Params  # The parent's weights that will train, on the host.
    at_start: Callable[[Params], Params]  # Makes all the weights that train of those.
    generator: Callable[[Params], samples.Generate]
    is_gathered: bool  # Whether each device rolls out with a whole copy.


def distill_job(
    job: Job, student: Student, parents: dict[str, Bundle], data: TrainingSet, viewer: samples.Viewer
) -> DistillJob:
    """Returns the job of stage 4, given the `job` that it has in common with the other stages."""
    config = job.config
    spec = job.spec
    pod = job.pod
    teacher = parents["teacher"]
    critic = parents.get("critic", teacher)
    critic_part = Partition.of(config, critic.spec.param_shapes(), critic.params)
    frozen = distill.Frozen(on_devices(pod, teacher, config.seed, dict), job.base)
    if critic_part.frozen:
        own_base = {} if critic is teacher else on_devices(pod, critic, config.seed, critic_part.base)
        frozen = frozen._replace(critic=own_base)

    def initial_states(of_student: Params, of_critic: Params) -> distill.DistillState:
        filled = warm_start.fill(critic.spec, config.seed, of_critic)
        return distill.initial_state(config, student.at_start(of_student), critic_part.trained(filled, config.seed + 1))

    still_frames = 1 + spec.block * spec.clock.blocks(STILL_SECONDS)
    still = job.held_out.changed(functools.partial(sampling.standing_still, frames=still_frames))
    validation = Validation(spec, pod, viewer, batches=config.val_batches, still=still)

    def compare(params: Params) -> None:
        frames = teacher.provenance.get("frames", 0)
        many_steps = samples.generator(config, teacher.spec, pod, job.prompt, most_frames=frames)
        parent = joined(job.base, pod.jit(student.at_start, layout=None)(pod.place(student.inherited)))
        verdict.pronounce(
            job.run,
            viewer,
            validation,
            teacher=verdict.Contender(many_steps(frozen.teacher), teacher.spec.denoising_steps),
            parent=verdict.Contender(student.generator(parent), spec.denoising_steps),
            student=verdict.Contender(student.generator(params), spec.denoising_steps),
        )

    updates = config.generator_updates
    initial_state = functools.partial(job.run.state, initial_states, student.inherited, critic_part.rest(critic.params))
    return DistillJob(
        **vars(dataclasses.replace(job, initial_state=initial_state)),
        distillation=distill.Distillation.of_generators(
            config, spec, teacher.spec, critic.spec, job.prompt, gather_student=student.is_gathered
        ),
        frozen=frozen,
        generator_batches=job.run.training_batches(
            sampling.stage_batches(config, data, pod.own_rows(config.batch_size), updates),
            every=config.generator_every,
            new_shapes=sampling.first_of_each_kind(config, updates),
        ),
        score_rollouts=lambda params: validation.scores(student.generator(params)),
        compare=compare,
    )
