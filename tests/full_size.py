"""Converts and runs a model of the released size on this machine, with random weights in the authors' files.

    python -m tests.full_size runs/full_size

It needs 25 GB of disk, and is too long for CI. It prints each command's time and the most memory that any has used.
"""

import resource
import shutil
import subprocess
import sys
import time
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
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "wc_jax.cli.main", *map(str, arguments)], check=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{arguments[0]}: {time.perf_counter() - began:.0f} s, and {used.ru_maxrss / 1e6:.1f} GB so far", flush=True)


def main(out):
    out.mkdir(parents=True)
    decoder = out / "taew2_2.safetensors"
    write_random_bundle(out / "random", decoder)
    cs.write_published_round(out, "round", layout.RoundId(2393226, "de_mirage", 16), [0], TinyVae().latent_shape)
    run("convert", out / "random", "--out", out / "published")
    shutil.rmtree(out / "random")
    run("convert", out / "published", "--autoencoder", decoder, "--out", out / "model")
    data = out / "examples" / "data"
    run("rollout", "--model", out / "model", "--data", data, "--quantize=auto", "--seconds=2", "--out", out / "rollout")
    latents = np.load(out / "rollout" / "client_0" / "latents.npy")
    assert len(latents) == 9
    assert np.isfinite(latents).all()
    assert np.abs(latents[5:] - latents[1:5]).mean() > 0.1  # A block that fails repeats the last picture.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
