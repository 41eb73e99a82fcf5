import itertools

import jax
import pytest

from wc_jax.bench.kernels import MODES, results, worst_error
from wc_jax.parallel import attention
from wc_jax.parallel.absent import without_cudnn


@pytest.mark.parametrize("mode", MODES)
def test_splash_equals_the_plain_kernel_forward_and_backward(mode):
    plain, splash = (results(mode, kernel, "float32") for kernel in ("plain", "splash_interpreted"))
    assert worst_error(splash, plain) < 1e-5


def test_the_call_that_cudnn_is_given_means_the_same_to_xla(monkeypatch):
    library = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *x, implementation, **named: library(*x, **named))
    assert worst_error(*(results("a client's", kernel, "float32", (2, 3)) for kernel in ("cudnn", "plain"))) < 1e-5


@pytest.mark.parametrize("axes", [axes for axes in itertools.product((0, None), repeat=4) if 0 in axes])
def test_cudnn_takes_several_clients_whatever_they_share(axes):
    shapes = [((1, 2, 64, 128), "bfloat16")] * 3 + [((), "int32")]
    inputs = [
        jax.ShapeDtypeStruct((3,) * (axis == 0) + shape, dtype)
        for axis, (shape, dtype) in zip(axes, shapes, strict=True)
    ]
    with without_cudnn(), attention.using("cudnn"):
        assert jax.eval_shape(jax.vmap(attention.attend, axes), *inputs).shape == (3, 1, 2, 64, 128)
