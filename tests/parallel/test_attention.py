import functools
import itertools

import jax
import numpy as np
import pytest

from tests.small import normal
from wc_jax.bench.kernels import MODES, results, worst_error
from wc_jax.parallel import attention, splash
from wc_jax.parallel.absent import without_cudnn


@pytest.mark.parametrize("mode", MODES)
def test_splash_equals_the_plain_kernel_forward_and_backward(mode):
    plain, fused = (results(mode, kernel, "float32") for kernel in ("plain", "splash_interpreted"))
    assert worst_error(fused, plain) < 1e-5


def test_splash_reads_no_block_of_a_kv_cache_that_is_not_filled():
    q, k, v = (normal(1, 2, length, 128, seed=n) for n, length in enumerate((128, 768, 768)))
    want = attention.attend(q, k, v, 300)
    k[:, :, 512:] = v[:, :, 512:] = np.nan
    with attention.using("splash_interpreted"):
        got = jax.jit(functools.partial(attention.attend, block=256))(q, k, v, 300)
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_splash_does_little_more_work_than_the_papers_windows_need():
    window = 41 * 252
    block = splash.key_block(window, splash.BLOCK)
    open_keys = 252 * np.arange(5, 42, 4)  # In each block of stage 4's rollout.
    assert (open_keys + -open_keys % block).sum() <= 1.2 * open_keys.sum()
    assert -window % block + -window % splash.query_block(window, splash.BLOCK) < 0.05 * window
    assert all(splash.key_block(252 * frames, splash.BLOCK) % 256 == 0 for frames in range(1, 42))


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
