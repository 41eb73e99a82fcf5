"""Stage 4: distils the block-causal model to a few denoising steps, by distribution matching on its own rollouts.

python experiments/stage4_distill.py --config=experiments/configs/stage4.py:mini --workdir=runs/stage4
python experiments/stage4_distill.py --config=experiments/configs/stage4.py:paper --compile_for=h100:64
"""

import jax
import optax

from wc_jax.arrays import Params
from wc_jax.cli import experiment
from wc_jax.data.examples import Batch
from wc_jax.training.feeding.batches import Metrics
from wc_jax.training.jobs.job import DistillJob
from wc_jax.training.objectives import distill
from wc_jax.training.parameters.optimizer import TrainState, ema_rate, if_finite


def train(job: DistillJob) -> None:
    """Updates the critic in every step, and the student in some."""
    config = job.config
    run = job.run
    dmd = job.distillation
    generator_optimizer, critic_optimizer = distill.optimizers(config)

    @job.pod.jit_step
    def generator_step(
        student: TrainState, critic: Params, frozen: distill.Frozen, batch: Batch, step: jax.Array
    ) -> tuple[TrainState, Metrics]:
        """Moves the student's rollouts towards what the teacher finds likely, and away from what the critic does."""
        loss, grads = dmd.generator_gradients(student.params, critic, frozen, batch, step)
        updates, opt_state = generator_optimizer.update(grads, student.opt_state, student.params)
        params = optax.apply_updates(student.params, updates)
        ema = student.ema and optax.incremental_update(params, student.ema, ema_rate(config.ema, step))
        grad_norm = optax.tree.norm(grads)
        student = if_finite(grad_norm, TrainState(params, opt_state, ema), student)
        return student, {"generator_loss": loss, "generator_grad_norm": grad_norm}

    @job.pod.jit_step
    def critic_step(
        critic: TrainState, student: Params, frozen: distill.Frozen, batch: Batch, step: jax.Array
    ) -> tuple[TrainState, Metrics]:
        """Teaches the critic to denoise what the student generates now."""
        loss, grads = dmd.critic_gradients(critic.params, student, frozen, batch, step)
        updates, opt_state = critic_optimizer.update(grads, critic.opt_state, critic.params)
        params = optax.apply_updates(critic.params, updates)
        grad_norm = optax.tree.norm(grads)
        critic = if_finite(grad_norm, TrainState(params, opt_state, ema=None), critic)
        return critic, {"critic_loss": loss, "critic_grad_norm": grad_norm}

    student, critic = job.initial_state()  # From the last checkpoint, if there is one.
    job.validate_if_due(run.start, job.score_rollouts, student.eval_params)
    for step in run.steps():
        metrics: Metrics = {}
        if step % config.generator_every == 0:
            student, metrics = generator_step(student, critic.params, job.frozen, job.generator_batches[step], step)
        critic, critic_metrics = critic_step(critic, student.params, job.frozen, job.batches[step], step)

        run.log(step + 1, metrics | critic_metrics)
        run.save_if_due(step + 1, distill.DistillState(student, critic))
        job.validate_if_due(step + 1, job.score_rollouts, student.eval_params)
    job.export(student.eval_params)
    job.give_verdict(student.eval_params)


if __name__ == "__main__":
    experiment.main(train, stage=4, description=__doc__)
