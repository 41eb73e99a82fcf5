"""Stage 3: makes the model block-causal by teacher forcing. See wc_jax/training/flow.py.

python experiments/stage3_causal.py --config=experiments/configs/stage3.py:doom --workdir=runs/stage3
"""

from wc_jax.cli import experiment

if __name__ == "__main__":
    experiment.main(stage=3, description=__doc__)
