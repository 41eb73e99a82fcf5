"""Stages 2 and 2s: adds the player state field, and then a teammate's block as memory.

The loss is stage 1's, with more weight on the cells that show a player. A memory window is scored on its last block.

    python experiments/stage2_player_state.py --config=experiments/configs/stage2.py:doom --workdir=runs/stage2
"""

from train_loop import minimise

from wc_jax.cli import experiment
from wc_jax.models.spec import ModelSpec
from wc_jax.training.config import FlowConfig
from wc_jax.training.jobs.job import Job
from wc_jax.training.objectives import flow


def train(job: Job[FlowConfig, ModelSpec]) -> None:
    """Trains the bidirectional model with the player state field, and in stage 2s with memory."""
    minimise(flow.objective(job.spec, job.config.loss, job.prompt), job)


if __name__ == "__main__":
    experiment.main(train, stage=2, description=__doc__)
