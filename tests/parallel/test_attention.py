import jax
import numpy as np
import pytest

from tests.attention_cases import MODES, flow_and_gradients, worst_error
from wc_jax.parallel import attention
from wc_jax.parallel.absent import without_cudnn


@pytest.mark.parametrize("mode", MODES)
def test_splash_equals_the_plain_kernel_forward_and_backward(mode):
    plain, splash = (flow_and_gradients(mode, kernel, "float32") for kernel in ("plain", "splash_interpreted"))
    assert worst_error(splash, plain) < 1e-5


def test_the_call_that_cudnn_is_given_means_the_same_to_xla(monkeypatch):
    library = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *x, implementation, **named: library(*x, **named))
    assert (
        worst_error(*(flow_and_gradients("cached", kernel, "float32", (2, 3)) for kernel in ("cudnn", "plain"))) < 1e-5
    )


def test_cudnn_takes_several_clients_that_share_their_valid_keys():
    x = jax.ShapeDtypeStruct((3, 1, 2, 64, 128), "bfloat16")
    with without_cudnn(), attention.using("cudnn"):
        mapped = jax.vmap(lambda q, k, v: attention.attend(q, k, v, np.arange(64) < 40))
        assert jax.eval_shape(mapped, x, x, x).shape == x.shape
