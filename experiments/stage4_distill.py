"""Stage 4: distils to four steps by distribution matching. The optax loop is wc_jax/training/distill.py.

python experiments/stage4_distill.py --config=experiments/configs/stage4.py:doom --workdir=runs/stage4
"""

from wc_jax.cli import experiment

if __name__ == "__main__":
    experiment.main(stage=4, description=__doc__)
