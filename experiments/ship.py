"""Replaces a shipped model's bundles with those of a finished `./run.sh train mini` or `doom`, in float16.

python experiments/ship.py runs/mini
"""

import dataclasses
import shutil
from typing import TypeVar

import jax
import numpy as np

from wc_jax.cli import process
from wc_jax.cli.options import Local
from wc_jax.weights import bundle, shipped, state_bundle

Stored = TypeVar("Stored", bundle.Bundle, state_bundle.StateBundle)

BUNDLES = {
    shipped.MODELS["mini"]: {"mini/teacher": "stage2s/model", "mini/stage3": "stage3/model"},
    shipped.MODELS["doom"]: {
        "stage2": "stage2/model",
        "stage2s": "stage2s/model",
        "stage3": "stage3/model",
        "stage4": "model",
    },
}
"""Where in a run each shipped bundle is. Doom's last has the decoder that was trained on generated latents."""


def halved(found: Stored) -> Stored:
    """Returns a bundle or a state bundle with its weights in float16. An autoencoder is left as it is."""
    return dataclasses.replace(found, params=jax.tree.map(lambda x: np.asarray(x, np.float16), found.params))


def main(run: Local, /) -> None:
    """Reads all of the run's bundles, and only then replaces the shipped ones."""
    names = shipped.for_game(bundle.load(run / "stage3" / "model").spec.game)
    models = {bundle.SHIPPED / name: bundle.load(run / folder) for name, folder in BUNDLES[names].items()}
    model = models[bundle.locate(names.model)]
    model.require_game(run, names.game, names.rounds)
    state = state_bundle.load(str(run / "state" / "model"), model)
    for folder in [*models, bundle.locate(names.state)]:
        shutil.rmtree(folder, ignore_errors=True)
    for folder, found in models.items():
        bundle.save(folder, halved(found))
    state_bundle.save(bundle.locate(names.state), halved(state))
    print(f"Wrote {bundle.SHIPPED}")


if __name__ == "__main__":
    process.run_script(main, __doc__)
