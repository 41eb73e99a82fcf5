"""Stage 3: makes the model block-causal, by teacher forcing.

Each block is noised to a timestep of its own, and denoised given the recorded blocks before it.

    python experiments/stage3_causal.py --config=experiments/configs/stage3.py:doom --workdir=runs/stage3
"""

from train_loop import minimise

from wc_jax.cli import experiment
from wc_jax.models.spec import ModelSpec
from wc_jax.training.config import FlowConfig
from wc_jax.training.jobs.job import Job
from wc_jax.training.objectives import flow


def train(job: Job[FlowConfig, ModelSpec]) -> None:
    """Trains the block-causal model by teacher forcing."""
    minimise(flow.objective(job.spec, job.config.loss, job.prompt), job)


if __name__ == "__main__":
    experiment.main(train, stage=3, description=__doc__)
