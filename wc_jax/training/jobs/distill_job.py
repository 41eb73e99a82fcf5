"""Adds to a stage's job what only stage 4 has: the teacher, the critic, the scores of rollouts and the verdict."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

from wc_jax.arrays import Params
from wc_jax.data.dataset import TrainingSet
from wc_jax.parallel import hosts
from wc_jax.training.feeding import sampling
from wc_jax.training.feeding.batches import Metrics
from wc_jax.training.jobs.job import DistillJob, Job
from wc_jax.training.jobs.parents import on_devices
from wc_jax.training.objectives import distill
from wc_jax.training.parameters import warm_start
from wc_jax.training.parameters.adapters import Partition, joined
from wc_jax.training.runs import samples
from wc_jax.training.runs.validation import STILL_SECONDS, Validation
from wc_jax.training.runs.verdict import Contender, pronounce
from wc_jax.weights.bundle import Bundle


class Student(NamedTuple):
    """How the student begins, and how it generates."""

    inherited: Params  # The parent's weights that will train, on the host.
    initial_weights: Callable[[Params], Params]  # Makes all the weights that train of those.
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
        trained = critic_part.trained(filled, config.seed + 1)
        return distill.initial_state(config, student.initial_weights(of_student), trained)

    still_frames = 1 + spec.block * spec.clock.blocks(STILL_SECONDS)
    still = job.held_out.changed(functools.partial(sampling.standing_still, frames=still_frames))
    validation = Validation(spec, pod, viewer, batches=config.val_batches, still=still)
    scored: list[Metrics] = []  # Since this process began.

    def score_rollouts(params: Params) -> Metrics:
        scored.append(validation.scores(student.generator(params)))
        return scored[-1]

    def compare(params: Params) -> None:
        hosts.say("Comparing the student with its parent and its teacher ...")
        frames = teacher.provenance.get("frames", 0)
        many_steps = samples.generator(config, teacher.spec, pod, job.prompt, most_frames=frames)(frozen.teacher)
        first_weights = pod.jit(student.initial_weights, layout=None)(pod.place(student.inherited))
        parent = student.generator(joined(job.base, first_weights))
        pronounce(
            job.run,
            viewer,
            teacher=Contender(many_steps, teacher.spec.denoising_steps, validation.likeness(many_steps)),
            parent=Contender(parent, spec.denoising_steps, validation.scores(parent) if job.run.start else scored[0]),
            student=Contender(student.generator(params), spec.denoising_steps, scored[-1]),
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
        score_rollouts=score_rollouts,
        compare=compare,
    )
