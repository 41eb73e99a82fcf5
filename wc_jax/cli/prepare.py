"""`wc-jax prepare`."""

from pathlib import Path

from data_pipeline.prepare import prepare as write_training_set
from data_pipeline.recordings import Recordings
from wc_jax.errors import InputError
from wc_jax.weights import bundle


def prepare(data: str, out: Path, autoencoder: str | None = None, fit_autoencoder: int = 0) -> None:
    if autoencoder and fit_autoencoder:
        raise InputError("--autoencoder and --fit-autoencoder exclude each other; pass one of them")
    recordings, reused = Recordings.open(bundle.locate(data)), None
    if not fit_autoencoder:
        found = bundle.load(autoencoder or bundle.DEFAULT)
        if not autoencoder and found.spec.game.name != recordings.game.name:
            raise InputError(f"{data}: no autoencoder ships for {recordings.game.name}; pass --fit-autoencoder")
        reused = found.autoencoder
    for reason, count in write_training_set(recordings, out, reused, fit_autoencoder).items():
        print(f"Skipped {count} {reason}")
    print(f"The training set is {out}")
