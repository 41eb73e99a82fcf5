import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh
from jax.sharding import PartitionSpec as P

from tests.small import bound, first_window, normal, random_params, small_spec
from wc_jax.bench import kernels
from wc_jax.bench.kernels import results, worst_error
from wc_jax.models.layers import Conv3x3, Linear
from wc_jax.models.lora import Adapted
from wc_jax.models.serving import for_clients
from wc_jax.parallel import attention, devices, products
from wc_jax.parallel.mesh import BATCH, CLIENT, MeshShape, client_mesh, training_mesh
from wc_jax.training.config import OptimizerConfig
from wc_jax.training.parameters.optimizer import make_optimizer

HAS_BFLOAT16 = devices.cpu_has_bfloat16()
ROUNDING = 2.0**-7  # Twice the most that rounding to bfloat16 changes a value by.

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these are a CPU's products")


@pytest.fixture(autouse=True)
def with_bfloat16(monkeypatch):
    """Any CPU can run these programs, if slowly."""
    monkeypatch.setattr(devices, "cpu_has_bfloat16", lambda: True)
    jax.config.update("jax_disable_most_optimizations", True)  # The module's own fixture turns this off again.


def with_gradients(function):
    def both(*inputs):
        output, backward = jax.vjp(function, *inputs)
        return output, *backward(jnp.cos(jnp.arange(output.size)).reshape(output.shape).astype(output.dtype))

    return both


def dense(dtype):
    return with_gradients(functools.partial(products.matmul, dtype=dtype))


def attend(dtype, length=None):
    return with_gradients(lambda *x: attention.attend(*(y.astype(dtype) for y in x), length).astype(jnp.float32))


def error(program, *inputs):
    return worst_error(*(jax.jit(program(dtype))(*inputs) for dtype in ("bfloat16", "float32")))


@pytest.mark.parametrize(
    "shape", [(1, 64, 32), (3, 5, 7), (8, 1, 8), (8, 8, 1), (96, 262, 64), (1200, 32, 72), (601, 1031, 523)]
)
def test_a_product_and_its_gradients_agree_with_float32(shape):
    rows, inputs, outputs = shape
    assert 0 < error(dense, normal(1, rows, inputs), normal(inputs, outputs, seed=1)) < ROUNDING


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0), (1, 2)])
def test_products_run_under_vmap(axes):
    shapes = [
        shape if axis is None else np.insert(shape, axis, 3)
        for axis, shape in zip(axes, [(96, 64), (64, 32)], strict=True)
    ]
    assert error(lambda dtype: jax.vmap(dense(dtype), axes), *(normal(*shape) for shape in shapes)) < ROUNDING


@pytest.mark.parametrize(("queries", "keys"), [(48, 48), (192, 432), (192, 720), (1, 7)])
def test_attention_agrees_with_float32_for_clients_that_have_their_own_lengths(queries, keys):
    def clients(dtype):
        return jax.vmap(lambda q, k, v, length: attend(dtype, length)(q, k, v), (0, 0, None, 0))

    q, k, v = normal(2, 1, 3, queries, 64), normal(2, 1, 3, keys, 64, seed=1), normal(1, 3, keys, 64, seed=2)
    assert error(clients, q, k, v, np.array([keys, keys // 2])) < 2 * ROUNDING


def test_products_run_on_meshes():
    x, kernel = normal(4, 48, 64), normal(64, 32, seed=1)
    exact = dense("float32")(x, kernel)
    with jax.set_mesh(training_mesh(MeshShape(1, 4, 1), jax.devices())):
        assert worst_error(jax.jit(dense("bfloat16"))(jax.device_put(x, BATCH), kernel), exact) < ROUNDING
    specs = {"in_specs": (P(CLIENT), P()), "out_specs": P(CLIENT)}
    by_client = jax.shard_map(functools.partial(products.matmul, dtype="bfloat16"), mesh=client_mesh(4), **specs)
    assert worst_error((jax.jit(by_client)(x, kernel),), exact[:1]) < ROUNDING


def test_a_kernels_gradient_needs_no_rows_of_another_device():
    x = normal(2, 1000, 8)  # All rows together would make an odd number of parts.
    with jax.set_mesh(training_mesh(MeshShape(2, 1, 1), jax.devices()[:2])):
        inputs = jax.device_put(x, BATCH), normal(8, 8, seed=1)
        program = jax.jit(dense("bfloat16")).lower(*inputs).compile()
        assert "all-gather" not in program.as_text()
        assert worst_error(program(*inputs), dense("float32")(*inputs)) < ROUNDING


def test_adapters_agree_with_float32():
    def adapted(dtype):
        def apply(x, *matrices):
            weights = {"kernel": Adapted(*matrices)}
            return Linear(32, dtype=dtype).apply({"params": weights}, x)

        return with_gradients(apply)

    assert error(adapted, normal(96, 64), normal(64, 32, seed=1), normal(64, 4), normal(4, 32)) < ROUNDING


def test_a_convolution_agrees_with_float32():
    def convolve(dtype):
        layer = Conv3x3(16, dtype=dtype)
        return with_gradients(lambda x, kernel, bias: layer.apply({"params": {"kernel": kernel, "bias": bias}}, x))

    assert 0 < error(convolve, normal(2, 5, 6, 8, 23), normal(3, 3, 23, 16, seed=1), normal(16)) < ROUNDING


@pytest.mark.parametrize("mode", ["teacher-forced", "a client's"])
def test_a_generator_and_its_gradients_agree_with_float32(monkeypatch, mode):
    monkeypatch.setattr(kernels, "_CONFIG", dataclasses.replace(kernels._CONFIG, layers=2, remat=False, unroll=True))
    rounded, exact = results(mode, "mixed", "bfloat16", (2, 4)), results(mode, "plain", "float32", (2, 4))
    assert 0 < worst_error(rounded, exact) < 2 * ROUNDING


def test_muon_agrees_with_float32_and_has_the_same_state():
    grads = {"blocks": {"ffn": {"hidden": {"kernel": normal(2, 32, 96)}, "out": {"kernel": normal(2, 96, 32)}}}}
    optimizers = (make_optimizer(OptimizerConfig(muon_lr=1.0), 10, dtype) for dtype in ("bfloat16", "float32"))
    (rounded, state), (exact, same) = (jax.jit(x.update)(grads, x.init(grads), grads) for x in optimizers)
    assert 0 < worst_error(jax.tree.leaves(rounded), jax.tree.leaves(exact)) < 0.05  # Five iterations magnify it.
    jax.tree.map(np.testing.assert_array_equal, state, same)


@pytest.mark.skipif(not HAS_BFLOAT16, reason="this CPU has no bfloat16 instructions")
def test_xla_widens_no_operand():
    cases = (dense, [(480, 64), (64, 96)]), (dense, [(480, 768), (768, 96)]), (attend, [(2, 3, 96, 64)] * 3)
    for program, shapes in cases:
        text = jax.jit(program("bfloat16")).lower(*(normal(*shape) for shape in shapes)).compile().as_text()
        operands = re.findall(r" dot\(%(\S+), %(\S+)\)", text)
        assert {re.search(rf"%{re.escape(name)} = (\w+)", text)[1] for pair in operands for name in pair} == {"bf16"}


def test_a_cpu_without_bfloat16_converts_no_more_than_in_float32(monkeypatch):
    monkeypatch.setattr(devices, "cpu_has_bfloat16", lambda: False)
    batch = first_window(5)

    def programs(dtype):
        spec = small_spec(3, generator={"dtype": dtype, "body_hidden": 0, "eps": 2e-6})  # A config that no cache has.
        params = random_params(spec)
        x, t = batch.frames.latents, np.zeros((1, 5), np.float32)

        def loss(params):
            generator = bound(spec, params, None, batch)
            return generator.cached(generator.prefill(x[:, :1], t[:, :1]), x[:, 1:], t[:, 1:]).sum()

        lowered = jax.jit(jax.grad(loss)).lower(params), jax.jit(loss).lower(for_clients(spec.generator, params))
        return [re.findall(r"stablehlo.(?:convert|dot_general)|bf16", program.as_text()) for program in lowered]

    assert programs("bfloat16") == programs("float32")


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_an_accelerator_keeps_results_in_bfloat16_whatever_its_host_has(monkeypatch, platform):
    monkeypatch.setattr(devices, "cpu_has_bfloat16", lambda: False)
    mesh = AbstractMesh((1,), (CLIENT,), abstract_device=AbstractDevice("any", 1, platform))
    with jax.sharding.use_abstract_mesh(mesh):
        assert products.types("bfloat16") == (jnp.bfloat16, jnp.bfloat16)
