"""State tokens and joint generation."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from tests.small import assert_close, bound, normal, random_params, small_spec, windows
from wc_jax.models.generator import Generator
from wc_jax.training.parameters import warm_start
from wc_jax.world.frames import take

TOKENS = {"injector_hidden": 0, "body_hidden": 0, "state_hidden": 24}


@functools.partial(jax.jit, static_argnums=0)
def flow(spec, params, batch):
    return bound(spec, params, None, batch).bidirectional(
        batch.frames.latents, np.full((len(batch.info.slot), 5), 500.0)
    )


def test_a_view_attends_to_its_partner_and_to_no_other_sample():
    spec = small_spec(2, generator=TOKENS | {"views": 2})
    batch = windows(5)
    latents = batch.frames.latents.copy()
    latents[2] += 1
    changed = batch.replace(frames=batch.frames.replace(latents=latents))
    before, after = (flow(spec, random_params(spec), x) for x in (batch, changed))
    assert (np.abs(after - before).max((1, 2, 3, 4)) > 1e-3).tolist() == [True, False, True, False]


def test_views_side_by_side_are_one_wide_frame():
    bare = {"injector_hidden": 0, "body_hidden": 0, "ray_hidden": 0, "control_hidden": 0}
    one = small_spec(2, generator=bare)
    joint = small_spec(2, generator=bare | {"views": 2, "side_by_side": True})
    params = random_params(one)
    batch = take(windows(5), slice(2))
    wide = Generator(one.generator, params, bound(one, params, None, batch).embeddings)
    want = jax.jit(wide.bidirectional)(np.concatenate(batch.frames.latents, 2)[None], np.full((1, 5), 500.0))
    assert_close(np.concatenate(flow(joint, params, batch), 2), want[0])


@pytest.mark.parametrize("trained", [False, True])
def test_state_tokens_start_without_effect_and_then_tell_where_others_are(trained):
    spec = small_spec(2, generator=TOKENS | {"from_scratch": False})
    batch = windows(5)
    parent = dataclasses.replace(spec, generator=dataclasses.replace(spec.generator, state_hidden=0))
    params = (
        random_params(spec) if trained else jax.jit(functools.partial(warm_start.fill, spec, 0))(random_params(parent))
    )
    states = jax.tree.map(np.copy, batch.frames.players.states)
    states.position[:, :, 3, :2] += 100 * normal(2)
    moved = batch.replace(frames=batch.frames.replace(players=batch.frames.players.replace(states=states)))
    assert (np.abs(flow(spec, params, moved) - flow(spec, params, batch))[0].max() > 1e-3) == trained
