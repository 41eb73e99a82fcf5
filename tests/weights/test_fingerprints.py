"""Our tensors' names and shapes, against the MD5 by which DiffSynth-Studio knows Wan2.2's real files."""

import dataclasses
import hashlib

import pytest

from wc_jax.game import COUNTER_STRIKE
from wc_jax.models import presets
from wc_jax.models.autoencoders.wan import WanVae
from wc_jax.models.spec import ModelSpec
from wc_jax.weights import torch_names


def backbone():
    added = dict.fromkeys(("control_hidden", "signal_hidden", "ray_hidden", "injector_hidden"), 0)
    model = dataclasses.replace(presets.PAPER, generator=dataclasses.replace(presets.PAPER.generator, **added))
    spec = ModelSpec(**vars(model), stage=1, game=COUNTER_STRIKE, latent_shape=WanVae().latent_shape)
    return torch_names.export(spec.param_shapes(), spec.generator.patch)


def vae():
    return torch_names.export(WanVae().param_shapes(), renames=torch_names.AUTOENCODER)


@pytest.mark.parametrize(
    ("export", "count", "md5"),
    [(backbone, 825, "1f5ab7703c6fc803fdded85ff040c316"), (vae, 196, "e1de6c02cdac79f8b739f4d3698cd216")],
)
def test_our_tensors_are_those_of_the_published_file(export, count, md5):
    found = export()
    words = [*found, *(f"{name}:{'_'.join(map(str, x.shape))}" for name, x in found.items())]
    assert (len(found), hashlib.md5(",".join(sorted(words)).encode()).hexdigest()) == (count, md5)
