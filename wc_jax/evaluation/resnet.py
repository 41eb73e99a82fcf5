"""The features of a pretrained ResNet-18, in which pictures can be compared much as the eye compares them."""

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.errors import InputError
from wc_jax.weights import hub, tensors

WEIGHTS = "hf://timm/resnet18.a1_in1k/model.safetensors"
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_STAGES = 3

Weights = dict[str, jax.Array]


def load(address: str = WEIGHTS) -> Weights:
    """Returns the weights in a safetensors file that has timm's names, on this machine or on the Hub."""
    path = hub.fetch(list(hub.listing(address).values())[:1])[0]
    found = tensors.read(path)
    if f"layer{_STAGES}.1.conv2.weight" not in found:
        raise InputError(f"{address}: is not a ResNet-18 with timm's names; name one such as {WEIGHTS}")
    return {name: jnp.asarray(np.asarray(tensor), jnp.float32) for name, tensor in found.items()}


def _conv_norm(weights: Weights, x: jax.Array, conv: str, norm: str, stride: int = 1) -> jax.Array:
    kernel = weights[f"{conv}.weight"]
    padding = [(kernel.shape[-1] // 2,) * 2] * 2
    x = jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "OIHW", "NHWC"))
    x = (x - weights[f"{norm}.running_mean"]) * jax.lax.rsqrt(weights[f"{norm}.running_var"] + 1e-5)
    return x * weights[f"{norm}.weight"] + weights[f"{norm}.bias"]


def _residual_block(weights: Weights, x: jax.Array, name: str) -> jax.Array:
    halves = f"{name}.downsample.0.weight" in weights
    y = jax.nn.relu(_conv_norm(weights, x, f"{name}.conv1", f"{name}.bn1", 2 if halves else 1))
    y = _conv_norm(weights, y, f"{name}.conv2", f"{name}.bn2")
    return jax.nn.relu(y + (_conv_norm(weights, x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if halves else x))


@jax.jit
def features(weights: Weights, frames: jax.Array) -> jax.Array:
    """Returns the third stage's features [T, height / 16, width / 16, 256] of uint8 `frames` [T, height, width, 3]."""
    x = (frames / 255 - np.array(IMAGENET_MEAN)) / np.array(IMAGENET_STD)
    x = jax.nn.relu(_conv_norm(weights, x, "conv1", "bn1", 2))
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), ((0, 0), (1, 1), (1, 1), (0, 0)))
    for stage in range(1, _STAGES + 1):
        for block in range(2):
            x = _residual_block(weights, x, f"layer{stage}.{block}")
    return x
