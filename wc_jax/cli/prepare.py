"""`wc-jax prepare`."""

import dataclasses
import functools
from pathlib import Path

from data_pipeline import prepare as preparation
from data_pipeline.fitting import fit_autoencoder as fit
from data_pipeline.memory import Search
from data_pipeline.prepare import Encoder, Sources
from data_pipeline.recordings import Recordings
from wc_jax import presets
from wc_jax.cli import sources
from wc_jax.errors import InputError
from wc_jax.files import parse
from wc_jax.game import COUNTER_STRIKE, DOOM
from wc_jax.models.codecs.patches import PatchCodec
from wc_jax.models.codecs.wan import WanVae
from wc_jax.weights import bundle, hub

_USUAL = {DOOM.name: bundle.DEFAULT, COUNTER_STRIKE.name: hub.SCHEME + hub.WAN_DIFFUSERS}


def _encoder(recordings: Recordings, name: str | None, steps: int, size: list[int] | None) -> Encoder:
    if name and steps:
        raise InputError("--autoencoder and --fit-autoencoder exclude each other; pass one of them")
    if steps:
        config = parse({"size": size or PatchCodec.size}, PatchCodec, "--size")
        return Encoder(
            f"fitted at {config.size} in {steps} steps", config, functools.partial(fit, recordings, config, steps)
        )
    if not (name := name or _USUAL.get(recordings.game.name)):
        raise InputError(f"{recordings.root}: {recordings.game.name} has no autoencoder yet; pass --fit-autoencoder")
    autoencoder = sources.autoencoder(name, (size[0], size[1]) if size else WanVae.size)
    if size and (
        tuple(size) != autoencoder.config.size or any(side % 32 for side in size if not autoencoder.config.local)
    ):
        raise InputError(f"--size: does not suit {name}; leave it out, or use multiples of 32 with a Wan2.2 file")
    return Encoder.of(autoencoder)


def prepare(
    data: str,
    out: Path,
    autoencoder: str | None = None,
    fit_autoencoder: int = 0,
    size: list[int] | None = None,
    hosts: int = 1,
    host: int = 0,
    **search_options: int,
) -> None:
    if host >= hosts:
        raise InputError(f"--host: {host} is not one of {hosts} --hosts, which count from 0; correct either")
    recordings = Recordings.open(sources.recordings(data))
    if sources.on_hub(data):  # The published rounds are all held out, and only serve to try a stage.
        recordings = dataclasses.replace(recordings, holds_out=False)
    for line in Sources.of(recordings).left_out():
        print(line)
    encoder = _encoder(recordings, autoencoder, fit_autoencoder, size)
    search = dataclasses.replace(Search.of(presets.DOOM if encoder.config.local else presets.PAPER), **search_options)
    if manifest := preparation.prepare(recordings, out, encoder, search, (host, hosts)):
        for reason, count in manifest.skipped.items():
            print(f"Skipped {count} {reason}")
        print(f"The training set is {out}")
    else:
        print(f"This host's parts of {out} are finished. The last host to end completes the set.")
