"""Stage 1: a bidirectional video model that follows one player's controls, trained by flow matching.

All frames of a window but the first are noised to one timestep and denoised together.

    python experiments/stage1_bidirectional.py --config=experiments/configs/stage1.py:doom --workdir=runs/stage1
"""

from train_loop import minimise

from wc_jax.cli import experiment
from wc_jax.models.spec import ModelSpec
from wc_jax.training.config import FlowConfig
from wc_jax.training.jobs.job import Job
from wc_jax.training.objectives import flow


def train(job: Job[FlowConfig, ModelSpec]) -> None:
    """Trains the bidirectional video model by flow matching."""
    minimise(flow.objective(job.spec, job.config.loss, job.prompt), job)


if __name__ == "__main__":
    experiment.main(train, stage=1, description=__doc__)
