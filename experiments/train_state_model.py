"""Trains the state model and the depth head, with which a client finds its own position in its generated video.

python experiments/train_state_model.py --config=experiments/configs/state_model.py:doom --workdir=runs/state
"""

from train_loop import minimise

from wc_jax.cli import experiment
from wc_jax.models.state.spec import StateSpec
from wc_jax.training.config import StateRunConfig
from wc_jax.training.jobs.job import Job
from wc_jax.training.objectives import state_model


def train(job: Job[StateRunConfig, StateSpec]) -> None:
    """Trains the state model and the depth head together."""
    minimise(state_model.objective(job.spec, job.config), job)


if __name__ == "__main__":
    experiment.main(train, stage="state", description=__doc__)
