import functools

import jax
import numpy as np
import pytest

from tests.small import (
    PRIORS,
    SHIPPED_CLOCK,
    bound,
    normal,
    random_params,
    shipped_model,
    small_spec,
    standing,
    states_of,
    windows,
)
from wc_jax.client.window import memory_block, memory_frames
from wc_jax.evaluation.detector import body_boxes
from wc_jax.game import DEATHMATCH, DOOM
from wc_jax.models.conditions import window_conditions
from wc_jax.models.extensions import body_image, map_image
from wc_jax.models.extensions.recall import Columns, Recall
from wc_jax.world import geometry
from wc_jax.world.frames import take

SIZE = (24, 32)
FAR_AWAY = [[9e3, 0, 0, 0, 0, 1]] * 4


def looking(seed, pitch):
    rng = np.random.default_rng(seed)
    return standing([[*rng.uniform(-150, 150, 2), 0, rng.uniform(-180, 180), pitch, 1], *FAR_AWAY[1:]])


def square_room(half):
    """A plan whose logit is the distance to the walls of a square. The view's extent ends 316 u from the middle."""
    outwards = np.abs(np.linspace(-1, 1, 129)) / 0.8 * 316
    return np.float32(half - np.maximum(outwards, outwards[:, None]))[None] / 3


@pytest.mark.parametrize("pitch", [0, -20, 35, 70])
@pytest.mark.parametrize("seed", range(2))
def test_each_pixel_reads_the_wall_that_its_own_ray_meets(seed, pitch):
    """Each strip holds its own heights."""
    view = looking(seed, pitch)
    size = (60, 320)
    rays = map_image.map_rays(view, size)
    strips = np.broadcast_to(np.linspace(-112, 112, 64)[:, None], (1, size[1], 64, 1))
    image, distance = map_image.read_strips(strips, rays, map_image.wall_distance(square_room(250), rays))

    camera = view.frames.cameras[0]
    direction = geometry.rotate(camera[:3, :3], geometry.cell_rays(size, DOOM.tan_half_fov))
    length = ((250 * np.sign(direction[..., :2]) - camera[:2, 3]) / direction[..., :2]).min(-1)
    assert np.quantile(np.abs(distance[0] / (length * np.hypot(*direction.T[:2]).T) - 1), 0.98) < 0.04
    assert np.quantile(np.abs(image[0, :, 0] - (length * direction[..., 2]).clip(-112, 112)), 0.98) < 4


def test_a_level_camera_has_a_column_for_each_column_of_pixels():
    np.testing.assert_array_equal(map_image.map_rays(looking(0, 0), SIZE).column[0], np.indices(SIZE)[1])


def test_each_map_has_tables_of_its_own():
    module = map_image.MapImage(small_spec(2, generator=PRIORS).generator)
    rays = map_image.map_rays(looking(0, 0), SIZE)._replace(maps=np.array([[0.0, 1.0, 0.0]]))
    params = jax.jit(module.init)(jax.random.key(0), rays)
    grads = jax.jit(jax.grad(lambda p: module.apply(p, rays)[0].sum()))(params)["params"]
    for name in ("grids", "plan_1", "plan_8"):
        assert [bool(table.any()) for table in grads[name]] == [False, True, False]


def drawn(columns, wall=1e3, size=(48, 64)):
    """Opaque sprites on an image of zeros. The first team's are -1, and the second's 1."""
    view = standing(columns)
    inputs = np.zeros((1, size[0], 1, size[1])), np.full((1, *size), wall), body_image.bodies_in_view(view)
    module = body_image.BodyImage()
    params = jax.tree.map(np.array, module.init(jax.random.key(0), *inputs))
    params["params"]["shared"][:, -1] = 9
    params["params"]["by_team"][..., 0, :] = np.array([-0.2, 0.2])[:, None, None, None]
    return np.asarray(module.apply(params, *inputs))[0, :, 0]


@pytest.mark.parametrize("seed", range(3))
def test_a_sprite_covers_its_body_and_little_more(seed):
    rng = np.random.default_rng(seed)
    states = np.array([[0, 0, 0, rng.uniform(-20, 20), 0, 1], *FAR_AWAY[1:]], float)
    states[1:, 0] *= -1
    states[2, :2] = rng.uniform(90, 200), rng.uniform(-30, 30)
    left, top, right, bottom = body_boxes(DOOM, states_of([states]), 0, (48, 64))[0, 2]
    rows, columns = np.indices((48, 64)) + 0.5
    inside = (left < columns) & (columns < right) & (top < rows) & (rows < bottom)
    image = drawn(states)
    assert image[inside].min() > 0.8
    assert image.sum() == pytest.approx(1.2 * 1.5 * (right - left) * (bottom - top), rel=0.1)


def test_a_body_is_hidden_by_a_nearer_body_or_wall():
    def middle(distances, **options):
        return drawn([[x, 0, 0, 0, 0, 1] for x in (0, *distances)], **options)[26, 32]

    assert middle([200, 100, -100]) > 0.7
    assert middle([100, 200, -100]) < -0.7
    assert middle([100, 200, -100], wall=80) == 0


def test_with_poses_a_body_fires_falls_and_stays_down():
    view = standing([[0, 0, 0, 0, 0, 1], [150, 0, 0, 0, 0, 1], *FAR_AWAY[2:]])
    frames = jax.tree.map(np.array, take(view.frames, np.zeros(10, int)))
    frames.players.states.alive[2:, 1] = False
    buttons = np.zeros((*frames.players.ticks.valid.shape, 5), np.float32)
    buttons[1, 1, :, DEATHMATCH.buttons.index("attack")] = 1
    players = frames.players.replace(ticks=frames.players.ticks.replace(buttons=buttons))
    view = view._replace(game=DEATHMATCH, frames=frames.replace(players=players))
    nearest = take(body_image.bodies_in_view(view, poses=True), np.s_[:, -1])
    assert nearest.shown.all()
    assert nearest.gait.tolist() == [0, 2] + [0] * 8
    assert nearest.fallen.tolist() == [0, 0, 1, 2, 3, 4, 5, 6, 6, 6]


@pytest.mark.parametrize(("in_order", "share"), [(False, 0.2), (True, 0.97)])
def test_recall_in_order_reads_a_place_from_the_first_frame_that_shows_it(in_order, share):
    """Five frames show one place, and only the first has any colour."""
    index = np.zeros((1, 9, 1, 5), int)
    columns = Columns(np.zeros((1, 9, 1, 2)), np.zeros((1, 9, 1, 2)), index, index + 0.2)
    seen = np.zeros((1, 5, 1, 1, 3), np.float32)
    module = Recall(4, block=4, in_order=in_order)
    params = jax.tree.map(np.zeros_like, module.init(jax.random.key(0), columns, seen))
    params["params"]["colour"]["kernel"][0] = seen[0, 0] = 1
    assert module.apply(params, columns, seen)[0, -1, 0, 0] == pytest.approx(share, abs=0.01)


def test_no_body_is_drawn_with_the_field_off_or_in_a_memory_block():
    spec = small_spec(3, generator=PRIORS)
    window = jax.device_put(take(windows(9), 0))
    window = window.replace(frames=window.frames.replace(players=window.frames.players.without_path()))
    block = memory_block(take(window.frames, slice(1, 5)), 0)
    remembered = window.replace(frames=memory_frames(take(window.frames, slice(1)), 0, block))

    params = jax.device_put(random_params(spec))

    @functools.partial(jax.jit, static_argnums=1)
    def shown(window, field):
        return (
            window_conditions(spec, params, window, window.frames.latents[:1], anchor=0, field=field)
            .extra["priors"]
            .bodies.shown
        )

    assert shown(window, "on").any()
    assert not shown(window, "off").any()
    assert not shown(remembered, "on").any()


@pytest.mark.slow
def test_in_doom_the_sprites_draw_the_players_and_the_field_does_not():
    """docs/priors.md says so. With the field `off`, the sprites are gone too."""
    model = shipped_model()
    batch = windows(5, SHIPPED_CLOCK)
    noise = normal(4, 5, *model.spec.latent_shape)
    batch = batch.replace(frames=batch.frames.replace(latents=noise))

    @functools.partial(jax.jit, static_argnums=1)
    def flow(params, field):
        return bound(model.spec, params, None, batch, field=field).bidirectional(noise, np.full((4, 5), 1000.0))

    params = model.bundle.params
    injector = params["state_injector"]
    deaf = params | {
        "state_injector": injector | {"stem": injector["stem"] | {"kernel": 0 * injector["stem"]["kernel"]}}
    }
    without_field, without_both = (np.square(flow(deaf, mode) - flow(params, "on")).mean() for mode in ("on", "off"))
    assert without_field < 0.05 * without_both
