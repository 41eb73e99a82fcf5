"""How much of the gain of full fine-tuning an adapter recovers, on an arena whose walls have swapped their textures.

    python experiments/lora_study.py --out runs/lora

It records that arena, and fine-tunes the shipped stage 2 on it in both ways. Running it again goes on.
"""

import math
from pathlib import Path

import jax
import stage2_player_state

from data_pipeline.doom.record import record_matches
from data_pipeline.prepare import prepare_named
from wc_jax.cli import process
from wc_jax.cli.options import Local
from wc_jax.training import config_files
from wc_jax.training.jobs import start
from wc_jax.training.runs import checkpoints, log

COMMON = {"steps": 500, "batch_size": 4, "val_batches": 32, "sample_every": 0, "ema.decay": 0.0}
RUNS = {"full": {}, "adapter": {"lora.rank": 4, "lora.also_trains": '("priors/map/strip",)'}}


def fine_tune(data: Path, folder: Path, settings: dict) -> tuple[float, float, int]:
    """Returns a run's held-out loss before and after, and the number of weights that it trained."""
    overrides = [f"--config.{key}={value}" for key, value in (COMMON | settings | {"data": data}).items()]
    request = config_files.read_request([f"--config={Path(__file__).parent}/configs/stage2.py:doom", *overrides])
    start.run(stage2_player_state.train, request, str(folder), prepare=prepare_named)
    rows = log.read_rows(folder)
    before, *_, after = (row["val_loss"] for row in rows if "val_loss" in row)
    weights = checkpoints.stored_weights(str(folder), request.config.steps, live=True)
    return before, after, sum(math.prod(x.shape) for x in jax.tree.leaves(weights))


def main(*, out: Local, allow_open_port: bool = False) -> None:
    """Records, trains and compares, in the folder `out`. `allow_open_port` is as for `wc-jax record`."""
    start.prepare_process()
    record_matches(out / "recordings", matches=9, seconds=15, seed=2, allow_open_port=allow_open_port, retextured=True)
    prepare_named(str(out / "recordings"), out / "data")
    results = {name: fine_tune(out / "data", out / name, settings) for name, settings in RUNS.items()}
    before, best, everything = results["full"]
    for name, (_, after, count) in results.items():
        share = (before - after) / (before - best)
        print(f"{name}: trains {count / everything:.1%}, loss {before:.3f} to {after:.3f}, {share:.0%} of the gain")


if __name__ == "__main__":
    process.run_script(main, __doc__)
