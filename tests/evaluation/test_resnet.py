import re

import numpy as np
import pytest

from tests.small import shipped_round
from wc_jax.errors import InputError
from wc_jax.evaluation import resnet
from wc_jax.weights import tensors

TO_TIMM = {
    r"embedder.embedder.convolution": "conv1",
    r"embedder.embedder.normalization": "bn1",
    r"shortcut.convolution": "downsample.0",
    r"shortcut.normalization": "downsample.1",
    r"layer.(\d).convolution": lambda match: f"conv{int(match[1]) + 1}",
    r"layer.(\d).normalization": lambda match: f"bn{int(match[1]) + 1}",
    r"encoder.stages.(\d).layers": lambda match: f"layer{int(match[1]) + 1}",
}


@pytest.mark.slow
def test_the_features_are_those_of_transformers_resnet(tmp_path):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 6, 8], depths=[2] * 3, layer_type="basic")
    model = transformers.ResNetModel(config).eval()
    named = {}
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
        for pattern, replacement in TO_TIMM.items():
            name = re.sub(pattern, replacement, name)
        named[name] = tensor.numpy()
    tensors.write(tmp_path / "resnet.safetensors", named)

    frames = shipped_round().video(0, (120, 160), 2)
    normalised = torch.tensor((frames / 255 - resnet.IMAGENET_MEAN) / resnet.IMAGENET_STD, dtype=torch.float32)
    want = model(normalised.permute(0, 3, 1, 2)).last_hidden_state.permute(0, 2, 3, 1).detach().numpy()
    got = resnet.features(resnet.load(str(tmp_path / "resnet.safetensors")), frames)
    assert want.std() > 0.1
    np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-3)


def test_other_weights_are_refused(tmp_path):
    tensors.write(tmp_path / "other.safetensors", {"weight": np.zeros(1, np.float32)})
    with pytest.raises(InputError, match="is not a ResNet-18"):
        resnet.load(str(tmp_path / "other.safetensors"))
