"""Trains the state model and the depth head, with which a client finds its own position in its generated video.

python experiments/train_state_model.py --config=experiments/configs/state_model.py:doom --workdir=runs/state
"""

from train_loop import minimise

from wc_jax.cli import experiment
from wc_jax.state_spec import StateSpec
from wc_jax.training import state_model
from wc_jax.training.config import StateRunConfig
from wc_jax.training.job import Job


def train(job: Job[StateRunConfig, StateSpec]) -> None:
    """Trains the state model and the depth head together."""
    minimise(state_model.objective(job.spec, job.config), job)


if __name__ == "__main__":
    experiment.main(train, stage="state", description=__doc__)
