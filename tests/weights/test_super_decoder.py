"""taew2_2_super against a PyTorch model of its published architecture. We have not had the file itself."""

import dataclasses

import numpy as np
import pytest

from tests.small import normal
from wc_jax.models.autoencoders.tae import TinyVae
from wc_jax.weights import sources, tensors, torch_names

torch = pytest.importorskip("torch")
nn = torch.nn


class Block(nn.Module):
    def __init__(self, n):
        super().__init__()
        depthwise = nn.Conv2d(2 * n, 2 * n, 7, padding=3, groups=2 * n, bias=False)
        self.conv = nn.Sequential(depthwise, nn.Conv2d(2 * n, 4 * n, 1), nn.ReLU(), nn.Conv2d(4 * n, n, 1, bias=False))

    def forward(self, x):
        return x + self.conv(torch.cat([x, torch.cat([0 * x[:1], x[:-1]])], 1))


class Grow(nn.Module):
    def __init__(self, n, frames):
        super().__init__()
        self.conv = nn.Conv2d(n, n * frames, 1, bias=False)

    def forward(self, x):
        return self.conv(x).reshape(-1, *x.shape[1:])


@pytest.mark.slow
def test_its_file_loads_and_decodes_as_in_pytorch(tmp_path):
    torch.manual_seed(0)
    layers = [nn.Conv2d(48, 512, 1, bias=False)]
    for n, frames in (512, 1), (256, 2), (128, 2):
        layers += [Block(n), Block(n), Block(n), nn.Conv2d(n, 2 * n, 3, padding=1), nn.ReLU(), nn.PixelShuffle(2)]
        layers.append(Grow(n // 2, frames))
    decoder = nn.Sequential(*layers, nn.Conv2d(64, 12, 3, padding=1), nn.PixelShuffle(2))
    encoder = torch_names.export({"encoder": TinyVae().param_shapes()["encoder"]}, renames=torch_names.AUTOENCODER)
    found = {name: np.zeros(x.shape, np.float32) for name, x in encoder.items()}
    tensors.write(
        tmp_path / "super.safetensors", found | {f"decoder.{k}": x.numpy() for k, x in decoder.state_dict().items()}
    )

    ours = sources.autoencoder(str(tmp_path / "super.safetensors"), (32, 32))
    latents = 30 * normal(1, 3, 2, 2, 48)
    got, _ = dataclasses.replace(ours.config, dtype="float32").decode(ours.params, latents, None)
    want = decoder(torch.tensor(latents[0]).permute(0, 3, 1, 2)).detach().permute(0, 2, 3, 1)[3:].clip(0, 1)
    assert want.std() > 0.01
    np.testing.assert_allclose(got[0], want, atol=1e-4)
