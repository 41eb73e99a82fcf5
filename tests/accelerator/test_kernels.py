"""Run on a GPU or a TPU with `python -m pytest --noconftest tests/accelerator`. They need only JAX and Flax."""

import jax
import pytest

from wc_jax.bench.kernels import MODES, results, worst_error

FUSED = {"gpu": "cudnn", "tpu": "splash"}.get(jax.default_backend())

pytestmark = [pytest.mark.skipif(not FUSED, reason="needs a GPU or a TPU"), pytest.mark.parametrize("mode", MODES)]


def test_fused_attention_equals_plain_forward_and_backward(mode):
    assert worst_error(*(results(mode, kernel, "bfloat16", (12, 21)) for kernel in (FUSED, "plain"))) < 0.03


def test_bfloat16_stays_near_float32(mode):
    with jax.default_matmul_precision("highest"):
        exact = results(mode, "plain", "float32", (12, 21))
    assert worst_error(results(mode, FUSED, "bfloat16", (12, 21)), exact) < 0.05
