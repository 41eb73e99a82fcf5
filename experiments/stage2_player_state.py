"""Stage 2: adds the player state field and the foreground weight. See wc_jax/training/flow.py.

python experiments/stage2_player_state.py --config=experiments/configs/stage2.py:doom --workdir=runs/stage2
"""

from wc_jax.cli import experiment

if __name__ == "__main__":
    experiment.main(stage=2, description=__doc__)
