"""Trains a model's decoder further, on latents that the model itself generates from recorded controls and states.

    python experiments/train_decoder.py runs/doom/stage4/model --data runs/doom/recordings --out runs/doom/model

It writes the same generator with the new decoder. Only an autoencoder from `prepare --fit-autoencoder` can be trained.
"""

import dataclasses

import wc_jax
from data_pipeline.fitting import fit_decoder
from wc_jax.cli import process
from wc_jax.cli.options import Count, Local
from wc_jax.system.files import require_new
from wc_jax.weights import bundle


def main(name: str, /, *, data: str, out: Local, steps: Count = 1500, rounds: Count = 14) -> None:
    """Writes the bundle with its new decoder.

    Args:
        name: A bundle from stage 3 or 4.
        data: A folder of recordings.
        out: The new bundle.
        steps: Updates of the decoder.
        rounds: The most rounds to generate.
    """
    require_new(out)
    model = wc_jax.load(name)
    autoencoder = fit_decoder(model, model.open_recordings(data), steps=steps, rounds=rounds)
    provenance = model.bundle.provenance | {"decoder_steps": steps}
    bundle.save(out, dataclasses.replace(model.bundle, autoencoder=autoencoder, provenance=provenance))
    print(f"Wrote {out}")


if __name__ == "__main__":
    process.run_script(main, __doc__)
