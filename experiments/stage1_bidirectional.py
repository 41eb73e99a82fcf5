"""Stage 1: a bidirectional video model learns to follow one player's controls. See wc_jax/training/flow.py.

python experiments/stage1_bidirectional.py --config=experiments/configs/stage1.py:doom --workdir=runs/stage1
"""

from wc_jax.cli import experiment

if __name__ == "__main__":
    experiment.main(stage=1, description=__doc__)
