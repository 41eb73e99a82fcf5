import math

import jax
import numpy as np
import pytest

from tests.parity.cases import arrays, cases
from wc_jax.models.autoencoders.tae import TinyVae
from wc_jax.models.autoencoders.wan import WanVae
from wc_jax.system.video import resize_bilinear
from wc_jax.weights.torch_names import AUTOENCODER, export, import_tree


def wan(case):
    c = case.config
    assert (c.z_dim, c.temporal_downsample) == (48, [False, True, True])
    return WanVae(dim=c.dim, decoder_dim=c.dec_dim, multipliers=c.dim_mult, blocks=c.num_res_blocks, dtype="float32")


def half(case, codec, name):
    return arrays(import_tree(case.weights(), {name: codec.param_shapes()[name]}, case.path, AUTOENCODER))


def streamed(codec, params, latents):
    """Frame 0, and then the rest."""
    first, state = jax.jit(codec.decode)(params, latents[:, :1], None)
    return np.concatenate([first, jax.jit(codec.decode)(params, latents[:, 1:], state)[0]], 1)


@cases("wan_vae_encode")
def test_wan_encoder(case):
    codec = wan(case)
    pixels = np.moveaxis(case["in_pixels"], 1, -1) / 2 + 0.5
    case.check("out_latents", np.moveaxis(jax.jit(codec.encode)(half(case, codec, "encoder"), pixels), -1, 1))


@cases("wan_vae_decode")
def test_wan_decoder(case):
    codec = wan(case)
    pixels = streamed(codec, half(case, codec, "decoder"), np.moveaxis(case["in_latents"], 1, -1))
    case.check("out_pixels", np.moveaxis(2 * pixels - 1, -1, 1))


@cases("tae_encode")
def test_tae_encoder(case):
    codec = TinyVae(dtype="float32")
    case.check_latents("out_latents", jax.jit(codec.encode)(half(case, codec, "encoder"), case.latents("in_pixels")))


@cases("tae_decode")
def test_tae_decoder(case):
    codec = TinyVae(dtype="float32")
    case.check_latents("out_pixels", streamed(codec, half(case, codec, "decoder"), case.latents("in_latents")))


@pytest.mark.parametrize(("codec", "tensors", "values"), [(WanVae(), 196, 704_688_668), (TinyVae(), 128, 11_418_108)])
def test_full_size_has_the_published_tensors(codec, tensors, values):
    named = export(codec.param_shapes(), renames=AUTOENCODER)
    assert (len(named), sum(math.prod(leaf.shape) for leaf in named.values())) == (tensors, values)


@cases("frame_resize")
def test_frame_resize(case):
    pixels = np.stack([resize_bilinear(frame, (case.config.height, case.config.width)) for frame in case["in_frames"]])
    case.check("out_pixels", np.moveaxis((pixels / 255 - 0.5) * 2, -1, 0))
