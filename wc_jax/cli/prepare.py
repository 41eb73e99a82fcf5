"""`wc-jax prepare`."""

import dataclasses
from pathlib import Path

from data_pipeline.memory import Search
from data_pipeline.prepare import prepare as write_training_set
from data_pipeline.recordings import Recordings
from wc_jax.cli import presets
from wc_jax.errors import InputError
from wc_jax.weights import bundle


def prepare(
    data: str, out: Path, autoencoder: str | None = None, fit_autoencoder: int = 0, **search_options: int
) -> None:
    if autoencoder and fit_autoencoder:
        raise InputError("--autoencoder and --fit-autoencoder exclude each other; pass one of them")
    recordings, reused, search = Recordings.open(bundle.locate(data)), None, Search.of(presets.DOOM)
    if not fit_autoencoder:
        found = bundle.load(autoencoder or bundle.DEFAULT)
        if not autoencoder and found.spec.game.name != recordings.game.name:
            raise InputError(f"{data}: no autoencoder ships for {recordings.game.name}; pass --fit-autoencoder")
        reused, search = found.autoencoder, Search.of(found.spec)
    search = dataclasses.replace(search, **search_options)
    for reason, count in write_training_set(recordings, out, search, reused, fit_autoencoder).items():
        print(f"Skipped {count} {reason}")
    print(f"The training set is {out}")
