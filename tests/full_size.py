"""Converts and runs a model of the released size on this machine, with random weights in the authors' files.

    python -m tests.full_size runs/full_size

It needs 25 GB of disk, and is too long for CI. It prints each command's time and peak memory, with mapped files.
"""

import os
import shutil
import sys
from pathlib import Path

import numpy as np

from tests import counter_strike as cs
from wc_jax.data import layout
from wc_jax.models import presets
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.autoencoders.tae import TinyVae
from wc_jax.models.random_weights import random_params
from wc_jax.models.spec import ModelSpec
from wc_jax.models.state.cells import CellTable
from wc_jax.models.state.spec import StateSpec
from wc_jax.weights import bundle, state_bundle, tensors, torch_names


def write_random_bundle(folder, decoder):
    vae = Autoencoder(TinyVae(), random_params(TinyVae().param_shapes()))
    tensors.write(decoder, torch_names.export(vae.params, renames=torch_names.AUTOENCODER))
    world = {"game": cs.GAME, "latent_shape": vae.config.latent_shape}
    spec = ModelSpec(**vars(presets.PAPER), stage=4, **world)
    prompt = np.zeros((1, spec.generator.text_len, spec.generator.text_dim), np.float32)
    prompt[:, :10] = np.random.default_rng(0).normal(size=prompt[:, :10].shape)
    bundle.save(folder, bundle.Bundle(spec, random_params(spec.param_shapes(), "bfloat16"), vae, prompt))
    cells = CellTable((256.0, 256.0, 64.0), tuple((n % 4, *divmod(n // 4, 22), 0) for n in range(1860)))
    heads = StateSpec(cells=cells, **world)
    made = state_bundle.StateBundle(heads, random_params(heads.param_shapes()), vae.fingerprint, {})
    state_bundle.save(folder / bundle.STATE, made)


def run(*arguments):
    command = [sys.executable, "-m", "wc_jax.cli.main", *map(str, arguments)]
    _, status, used = os.wait4(os.spawnv(os.P_NOWAIT, sys.executable, command), 0)
    assert not status
    print(
        f"{arguments[0]}: {used.ru_utime + used.ru_stime:.0f} core-seconds, {used.ru_maxrss / 1e6:.1f} GB", flush=True
    )


def main(out):
    out.mkdir(parents=True)
    decoder = out / "taew2_2.safetensors"
    write_random_bundle(out / "random", decoder)
    cs.write_published_round(out, "round", layout.RoundId(2393226, "de_mirage", 16), [0], TinyVae().latent_shape)
    run("convert", out / "random", "--out", out / "published")
    shutil.rmtree(out / "random")
    run("convert", out / "published", "--autoencoder", decoder, "--out", out / "model")
    run("rollout", "--model", out / "model", "--data", out, "--quantize=auto", "--seconds=2", "--out", out / "rollout")
    latents = np.load(out / "rollout" / "client_0" / "latents.npy")
    assert len(latents) == 9
    assert np.isfinite(latents).all()
    assert np.abs(latents[5:] - latents[1:5]).mean() > 0.1  # A block that fails repeats the last picture.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
