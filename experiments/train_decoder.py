"""Trains a model's decoder further, on latents that the model itself generates from recorded controls and states.

    python experiments/train_decoder.py runs/doom/stage4/model --data runs/doom/recordings --out runs/doom/model

It writes the same generator with the new decoder. Only an autoencoder from `prepare --fit-autoencoder` can be trained.
"""

import argparse
import dataclasses
from pathlib import Path

import wc_jax
from data_pipeline.fitting import fit_decoder
from wc_jax.cli import process
from wc_jax.errors import InputError
from wc_jax.system.files import require_new
from wc_jax.weights import bundle


def main(name: str, *, data: str, out: Path, steps: int, rounds: int) -> None:
    """Writes the bundle `name`, with its decoder trained for `steps`, as the new folder `out`."""
    if min(steps, rounds) < 1:
        raise InputError("--steps and --rounds must be at least 1; raise them")
    require_new(out)
    model = wc_jax.load(name)
    autoencoder = fit_decoder(model, model.open_recordings(data), steps=steps, rounds=rounds)
    provenance = model.bundle.provenance | {"decoder_steps": steps}
    bundle.save(out, dataclasses.replace(model.bundle, autoencoder=autoencoder, provenance=provenance))
    print(f"Wrote {out}")


if __name__ == "__main__":
    parser = process.Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", metavar="MODEL", help="a bundle from stage 3 or 4")
    parser.add_argument("--data", required=True, metavar="DIR", help="the recordings")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the new bundle")
    parser.add_argument("--steps", type=int, default=1500, metavar="N", help="updates of the decoder (default: 1500)")
    parser.add_argument("--rounds", type=int, default=14, metavar="N", help="the most rounds to generate (default: 14)")
    with process.one_line_errors():
        options = parser.parse_args()
        process.start_quickly()
        main(**vars(options))
