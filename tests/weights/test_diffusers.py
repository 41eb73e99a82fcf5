"""Small models that Diffusers itself saved. They need the `torch` extra."""

import dataclasses

import jax
import numpy as np
import pytest

from tests.small import assert_close, normal
from wc_jax.cli.main import main
from wc_jax.models.autoencoders import wan
from wc_jax.models.generator import Generator
from wc_jax.models.inputs import Conditions
from wc_jax.weights import bundle, tensors

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch = pytest.importorskip("torch")
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=24,
        in_channels=48,
        out_channels=48,
        text_dim=8,
        freq_dim=16,
        ffn_dim=40,
        num_layers=3,
    )
    vae = diffusers.AutoencoderKLWan(
        base_dim=4,
        decoder_base_dim=8,
        z_dim=48,
        is_residual=True,
        in_channels=12,
        out_channels=12,
        patch_size=2,
        scale_factor_spatial=16,
    )
    for weight in (*transformer.parameters(), *vae.parameters()):
        weight += 0.03 * torch.randn_like(weight)
    folder = tmp_path_factory.mktemp("diffusers")
    transformer.save_pretrained(folder / "transformer", max_shard_size="200KB")
    vae.save_pretrained(folder / "vae")
    assert len(list((folder / "transformer").glob("*.safetensors"))) > 1
    tensors.write(folder / "prompt.safetensors", {"prompt_embeds": normal(1, 5, 8)})
    main(["convert", str(folder), "--prompt", str(folder / "prompt.safetensors"), "--out", str(folder / "bundle")])
    return torch, transformer.eval(), vae.eval(), bundle.load(folder / "bundle")


def channels_first(torch, x):
    return torch.tensor(np.moveaxis(x, -1, 1))


def test_the_transformer_gives_diffusers_output(saved):
    torch, transformer, _, model = saved
    latents = normal(1, 3, 4, 6, 48)
    config = dataclasses.replace(model.spec.generator, dtype="float32")
    want = transformer(channels_first(torch, latents), torch.tensor([700.0]), torch.tensor(model.prompt)).sample
    generator = Generator.bind(config, 0, model.params, Conditions(*[None] * 6, prompt=model.prompt))
    assert_close(jax.jit(generator.bidirectional)(latents, np.full((1, 3), 700.0)), np.moveaxis(want.numpy(), 1, -1))


def test_the_vae_gives_diffusers_output(saved):
    torch, _, vae, model = saved
    codec = dataclasses.replace(model.autoencoder.config, dtype="float32")
    params = model.autoencoder.params
    pixels = np.random.default_rng(0).uniform(size=(1, 9, 32, 48, 3)).astype(np.float32)
    means = vae.encode(channels_first(torch, 2 * pixels - 1)).latent_dist.mode()
    latents = jax.jit(codec.encode)(params, pixels)
    assert_close(latents * wan._STD + wan._MEAN, np.moveaxis(means.numpy(), 1, -1))
    decoded, _ = jax.jit(codec.decode)(params, latents, None)
    assert_close(np.clip(2 * decoded - 1, -1, 1), np.moveaxis(vae.decode(means).sample.numpy(), 1, -1))
