import dataclasses
import functools

import jax
import numpy as np
import pytest

from tests.small import (
    CLOCK,
    OTHER_CLOCKS,
    assert_close,
    bound,
    for_clocks,
    random_params,
    shipped_round,
    small_spec,
    standing,
    states_of,
    windows,
)
from wc_jax.evaluation.detector import body_boxes
from wc_jax.game import DOOM
from wc_jax.models import presets
from wc_jax.models.conditions import window_conditions
from wc_jax.models.extensions import field_channels, frozen
from wc_jax.models.extensions.hook import NO_HOOK
from wc_jax.models.extensions.select import hook_for
from wc_jax.training.parameters import warm_start
from wc_jax.world import geometry
from wc_jax.world.field import CHANNELS
from wc_jax.world.frames import take

GRID = (24, 32)


def view_of(table, clock=CLOCK):
    view = standing(np.zeros((4, 6)))
    return view._replace(clock=clock, frames=view.frames.replace(players=table))


def test_the_papers_generator_has_no_extension():
    assert hook_for(presets.PAPER.generator) is NO_HOOK
    assert hook_for(presets.DOOM.generator) != NO_HOOK


def test_early_states_are_those_of_the_first_video_frames():
    segment = shipped_round().segment(0, 41, CLOCK)
    early = frozen.early_states(view_of(segment.table))
    late = segment.table.states
    true = segment.states[1::4]
    np.testing.assert_array_equal(early[0].columns(), late[0].columns())
    assert np.abs(geometry.wrap_degrees(early.yaw[1:] - true.yaw)).max() < 0.01
    guessed, unmoved = (np.linalg.norm(x.position[1:] - true.position, axis=-1).mean() for x in (early, late))
    assert guessed < 0.25 * unmoved


def test_a_block_has_the_same_early_states_wherever_it_stands_in_a_window():
    table = shipped_round().segment(0, 13, CLOCK).table
    alone = frozen.early_states(view_of(take(table, np.array([0, 9, 10, 11, 12]))))
    np.testing.assert_array_equal(alone[1:].columns(), frozen.early_states(view_of(table))[9:].columns())


@pytest.mark.parametrize("seed", range(5))
def test_a_body_marks_the_tokens_that_its_box_touches(seed):
    rng = np.random.default_rng(seed)
    states = np.array([[0, 0, 0, rng.uniform(-20, 20), 0, 1]] + [[-99, 0, 0, 0, 0, 1]] * 3)
    states[1, :2] = rng.uniform(60, 300), rng.uniform(-30, 30)
    left, top, right, bottom = body_boxes(DOOM, states_of([states]), 0, GRID)[0, 1]
    rows, columns = np.indices(GRID)
    found = frozen.body_details(standing(states))
    touched = (columns < right) & (left < columns + 1) & (rows < bottom) & (top < rows + 1)
    np.testing.assert_array_equal(found.rank[0, ..., 0] != 0, touched)
    assert not np.stack(found)[..., 1].any()


def test_the_nearer_of_two_bodies_comes_first_and_a_hidden_one_not_at_all():
    def teams(**options):
        view = standing([[x, 0, 0, 0, 0, 1] for x in (0, 200, 100, -100)], **options)
        return frozen.body_details(view).team[0, GRID[0] // 2, GRID[1] // 2].tolist()

    assert teams() == [1, -1]
    assert teams(visible=[True, True, False, True]) == [-1, 0]


@pytest.mark.parametrize("seed", range(3))
def test_a_ray_reads_the_plan_along_its_own_track(seed):
    """Each cell of this plan holds its own coordinates."""
    rng = np.random.default_rng(seed)
    view = standing([[*rng.uniform(-99, 99, 2), 0, rng.uniform(-180, 180), rng.uniform(-30, 30), 1]] * 4, (3, 4))
    frames = view.frames
    rays = geometry.plucker_rays(frames.cameras, frames.controls.tan_half_fov, view.anchor, view.grid, 160)
    plan = np.stack(np.meshgrid(*[np.linspace(-3, 3, 7)] * 2, indexing="ij"), -1)
    samples = frozen.read_plan(plan, rays, frozen.ray_details(view))
    points = np.asarray(samples).reshape(12, -1, 2)[:, :10] - frames.cameras[0, :2, 3] / 160
    distances = points / rays.reshape(12, 1, -1)[..., :2]
    np.testing.assert_allclose(distances, np.broadcast_to(np.median(distances, (0, 2))[:, None], distances.shape), 0.02)
    assert (np.diff(distances, axis=1) > 0).all()


@for_clocks(CLOCK, *OTHER_CLOCKS)
def test_speed_is_the_recorded_fraction_of_the_top_speed(clock):
    segment = shipped_round().segment(0, 41, clock)
    stride = clock.video_per_latent
    true = np.linalg.norm(np.diff(segment.states.position[::stride], axis=0), axis=-1) / stride * DOOM.fps / 404
    np.testing.assert_allclose(field_channels.speed(view_of(segment.table, clock))[2::4], true[1::4], atol=0.01)


def test_an_added_channel_is_drawn_where_the_players_are(monkeypatch):
    monkeypatch.setitem(field_channels.EXTRA_CHANNELS, "side", lambda view: 0 * view.players.weapons + SIDES)
    spec = small_spec(3, generator={"field_channels": ("speed", "side")})
    window = take(windows(9), 0)
    conditions = functools.partial(
        window_conditions, spec, random_params(spec), window, window.frames.latents[:1], anchor=0
    )
    field = conditions(field="on").field
    assert field.shape[-1] == len(CHANNELS) + 2
    assert np.abs(field[..., -1]).max() > 0.05
    assert_close(field[..., -1], field[..., CHANNELS.index("team")])
    assert not conditions(field="off").field.any()


SIDES = np.array([-1, -1, 1, 1])


def test_a_model_with_an_added_channel_starts_as_its_parent_and_can_learn_it():
    parent = small_spec(2)
    spec = dataclasses.replace(parent, generator=dataclasses.replace(parent.generator, field_channels=("speed",)))
    batch = windows(5)

    def flow(spec, params):
        return bound(spec, params, None, batch).bidirectional(batch.frames.latents, np.full((4, 5), 500.0))

    @jax.jit
    def compare(inherited):
        params = warm_start.fill(spec, 0, inherited)
        got, backward = jax.vjp(functools.partial(flow, spec), params)
        return got, flow(parent, inherited), backward(got)[0]["state_injector"]["stem"]["kernel"][:, :, -1]

    got, want, gradient = compare(random_params(parent))
    assert_close(got, want)
    assert np.abs(gradient).max() > 1e-3
