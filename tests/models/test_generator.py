import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.small import (
    CLOCK,
    OTHER_CLOCKS,
    assert_close,
    bound,
    first_window,
    for_clocks,
    normal,
    random_params,
    small_spec,
)
from wc_jax.models.extensions.recall import Columns, Recall
from wc_jax.models.inputs import without_padding
from wc_jax.models.serving import for_clients
from wc_jax.training.parameters import warm_start

FRAMES = 13
SPEC = small_spec(3)


@pytest.fixture(scope="module")
def inputs():
    batch = first_window(FRAMES)
    t = np.random.default_rng(0).uniform(0, 1000, (2, 1, FRAMES)).astype(np.float32)
    return random_params(SPEC), batch, normal(*batch.frames.latents.shape, seed=1), t


@functools.partial(jax.jit, static_argnums=0)
def teacher_forced(spec, params, batch, x, t):
    return bound(spec, params, None, batch).teacher_forced(batch.frames.latents, t[0], x, t[1])


@for_clocks(CLOCK, *OTHER_CLOCKS)
def test_a_cached_pass_equals_an_uncached_one(inputs, clock):
    spec = small_spec(3, clock)
    frames = 1 + 3 * clock.block
    inputs = random_params(spec), first_window(frames, clock), inputs[2][:, :frames], inputs[3][..., :frames]

    @jax.jit
    def block_by_block(params, batch, x, t):
        generator = bound(spec, params, None, batch)
        context = batch.frames.latents
        cache = generator.prefill(context[:, :1], t[0, :, :1], spare=frames - 1)
        flows = []
        for block in (np.s_[:, start : start + clock.block] for start in range(1, frames, clock.block)):
            flows.append(generator.cached(cache, x[block], t[1][block]))
            cache = generator.write(cache, context[block], t[0][block])
        return jnp.concatenate(flows, 1), cache, generator.prefill(context, t[0])

    flow, written, prefilled = block_by_block(*inputs)
    assert_close(flow, teacher_forced(spec, *inputs)[:, 1:])
    assert_close(written, prefilled)


@pytest.mark.parametrize("start", [5, 9])
def test_no_block_depends_on_a_later_one(inputs, start):
    params, batch, x, t = inputs

    def swap_later(a, axis=1):
        return np.concatenate([a.take(range(start), axis), a.take(range(FRAMES - start), axis)], axis)

    changed = batch.replace(frames=jax.tree.map(swap_later, batch.frames))
    before = teacher_forced(SPEC, *inputs)
    after = teacher_forced(SPEC, params, changed, swap_later(x), swap_later(t, 2))
    np.testing.assert_array_equal(after[:, :start], before[:, :start])
    assert np.abs(after - before)[:, start:].mean() > 0.1


def test_a_block_reads_earlier_context_but_not_its_own_answer(inputs):
    params, batch, x, t = inputs
    latents = batch.frames.latents.copy()
    latents[:, 5:9] += 1
    changed = teacher_forced(SPEC, params, batch.replace(frames=batch.frames.replace(latents=latents)), x, t)
    change = np.abs(changed - teacher_forced(SPEC, *inputs))
    assert change[:, :9].max() == 0
    assert change[:, 9:].max() > 0.01


def test_recall_reads_only_what_earlier_blocks_showed_near_the_same_place():
    place = np.zeros((1, 9, 10, 2), np.float32)
    place[:, 7] = 50  # This frame shows another part of the map.
    samples = np.broadcast_to(np.arange(10), (1, 9, 3, 10))
    columns = Columns(normal(1, 9, 10, 6), place, samples, np.zeros(samples.shape))
    seen = normal(1, 9, 3, 2, 6)
    recall = Recall(hidden=8, block=4)
    params = recall.init(jax.random.key(0), columns, seen)
    slopes = jax.jit(jax.jacrev(lambda seen: recall.apply(params, columns, seen).sum((0, 2, 3))))(seen)
    blocks = np.array([0, 1, 1, 1, 1, 2, 2, 2, 2])
    reads = (blocks < blocks[:, None]) & (np.arange(9) != 7)[:, None]
    np.testing.assert_array_equal(np.any(slopes, (1, 3, 4, 5)), reads)


def test_remat_and_unrolling_leave_the_gradient_alone(inputs):
    def gradient(**settings):
        spec = small_spec(3, generator=settings)
        return jax.jit(jax.grad(lambda params: jnp.square(teacher_forced(spec, params, *inputs[1:])).mean()))(inputs[0])

    assert_close(gradient(remat=True), gradient(unroll=True))


def test_bfloat16_stays_near_float32(inputs, monkeypatch):
    monkeypatch.setattr("wc_jax.parallel.devices.cpu_has_bfloat16", lambda: True)
    exact, rounded = (teacher_forced(small_spec(3, generator={"dtype": d}), *inputs) for d in ("float32", "bfloat16"))
    assert rounded.dtype == jnp.float32
    assert 0 < np.linalg.norm(rounded - exact) < 0.03 * np.linalg.norm(exact)


def test_modules_added_to_a_pretrained_model_change_nothing_at_first(inputs):
    bare = small_spec(3, generator={"injector_hidden": 0, "ray_hidden": 0, "from_scratch": False})
    full = dataclasses.replace(bare, generator=dataclasses.replace(SPEC.generator, signal_hidden=8, from_scratch=False))
    params = random_params(bare)
    filled = jax.jit(functools.partial(warm_start.fill, full, 0))(params)
    assert filled.keys() - params.keys() == {"state_injector", "ray_embedding", "observer_signals"}
    assert_close(teacher_forced(full, filled, *inputs[1:]), teacher_forced(bare, params, *inputs[1:]))


def test_one_row_of_padding_stands_for_all_of_it(inputs):
    spec = small_spec(3, generator={"text_dim": 8, "text_len": 40})
    params = random_params(spec)
    _, batch, x, t = inputs
    padded = np.pad(normal(1, 3, 8), ((0, 0), (0, 37), (0, 0)))

    @jax.jit
    @jax.value_and_grad
    def loss(params, prompt):
        return (bound(spec, params, prompt, batch).bidirectional(x, t[0]) * x).mean()

    assert without_padding(padded).shape == (1, 3, 8)
    assert_close(loss(params, without_padding(padded)), loss(params, padded), 1e-5)


def test_a_clients_weights_give_the_same_flow_and_in_eight_bits_nearly_so(inputs):
    spec = small_spec(3, generator={"text_dim": 8, "text_len": 40})
    params = random_params(spec)
    prompt = normal(1, 3, 8)
    _, batch, x, t = inputs

    @jax.jit
    def last_block(params):
        generator = bound(spec, params, prompt, batch)
        cache = generator.prefill(x[:, :5], t[0, :, :5], spare=4)
        return generator.cached(generator.write(cache, x[:, 5:9], t[0, :, 5:9]), x[:, 9:], t[1, :, 9:])

    exact = last_block(params)
    same, *rounded = (
        last_block(for_clients(spec.generator, params, prompt, eight_bits=x)) for x in (None, "int8", "fp8")
    )
    assert_close(same, exact)
    of_int8, of_fp8 = (np.linalg.norm(x - exact) / np.linalg.norm(exact) for x in rounded)
    assert 1e-3 < of_int8 < 0.03
    assert 2 * of_int8 < of_fp8 < 0.1


def test_a_client_holds_a_trained_models_matrices_in_bfloat16(monkeypatch):
    monkeypatch.setattr("wc_jax.parallel.devices.cpu_has_bfloat16", lambda: True)
    config = dataclasses.replace(SPEC.generator, dtype="bfloat16")
    (layer, _) = for_clients(config, random_params(SPEC))["blocks"].layers
    assert layer["ffn"]["out"]["kernel"].dtype == layer["self_attn"]["q"]["kernel"].dtype == jnp.bfloat16
