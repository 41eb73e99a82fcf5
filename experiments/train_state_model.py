"""Trains the state model and the depth head, which close the loop. See wc_jax/training/heads.py.

python experiments/train_state_model.py --config=experiments/configs/state_model.py:doom --workdir=runs/state
"""

from wc_jax.cli import experiment

if __name__ == "__main__":
    experiment.main(stage="state", description=__doc__)
