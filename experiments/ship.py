"""Replaces the package's shipped bundles with those of a finished `./run.sh train doom`, in float16.

python experiments/ship.py runs/doom
"""

import argparse
import dataclasses
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np

from wc_jax.cli import process
from wc_jax.weights import bundle, state_bundle

BUNDLES = {"stage2": "stage2/model", "stage2s": "stage2s/model", "stage3": "stage3/model", "stage4": "model"}
"""Where in a run each shipped bundle is. The last has the decoder that was trained on generated latents."""


def halved(found: Any) -> Any:
    """Returns a bundle or a state bundle with its weights in float16. An autoencoder is left as it is."""
    return dataclasses.replace(found, params=jax.tree.map(lambda x: np.asarray(x, np.float16), found.params))


def main(run: Path) -> None:
    """Reads all of the run's bundles, and only then replaces the shipped ones."""
    models = {name: bundle.load(run / folder) for name, folder in BUNDLES.items()}
    state = state_bundle.load(str(run / "state" / "model"), models["stage4"])
    for name in [*models, "state"]:
        shutil.rmtree(bundle.SHIPPED / name, ignore_errors=True)
    for name, model in models.items():
        bundle.save(bundle.SHIPPED / name, halved(model))
    state_bundle.save(bundle.SHIPPED / "state", halved(state))
    print(f"Wrote {bundle.SHIPPED}")


if __name__ == "__main__":
    parser = process.Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, metavar="RUN", help="the folder of the run")
    with process.one_line_errors():
        main(**vars(parser.parse_args()))
