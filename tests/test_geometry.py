"""Properties that hold for any camera, on seeded draws."""

import numpy as np
import pytest

from wc_jax.world import geometry

GRID = (6, 8)
TANS = (1.0, 0.625)


@pytest.fixture(params=range(5))
def rng(request):
    return np.random.default_rng(request.param)


def cameras(rng, count=7):
    return geometry.camera(
        rng.normal(0, 300, (count, 3)), rng.uniform(-720, 720, count), rng.uniform(-89, 89, count), 41
    )


def test_cameras_are_rotations_without_roll(rng):
    rotation = np.asarray(cameras(rng))[:, :3, :3]
    np.testing.assert_allclose(
        rotation @ rotation.swapaxes(1, 2), np.broadcast_to(np.eye(3), rotation.shape), atol=1e-5
    )
    np.testing.assert_allclose(np.linalg.det(rotation), 1, atol=1e-5)
    assert (rotation[:, 2, 0] == 0).all()


def test_a_point_on_a_cells_ray_projects_to_its_centre(rng):
    camera = cameras(rng)[0]
    depth = rng.uniform(20, 900, (48, 1))
    points = camera[:3, 3] + depth * geometry.rotate(
        camera[:3, :3], geometry.cell_rays(GRID, np.array(TANS)).reshape(-1, 3)
    )
    body = geometry.project_bodies(camera, points, 56, TANS, GRID)
    np.testing.assert_allclose([body.row, body.column], np.indices(GRID).reshape(2, -1) + 0.5, atol=1e-3)
    np.testing.assert_allclose(body.depth, depth[:, 0], rtol=1e-4)


def test_rays_are_plucker_lines_that_move_with_their_anchor(rng):
    views = cameras(rng)
    motion = cameras(rng)[0]
    tan_half_fov = np.tile(TANS, (7, 1))
    rays = geometry.plucker_rays(views, tan_half_fov, views[2], GRID, 420)
    np.testing.assert_allclose(np.linalg.norm(rays[..., :3], axis=-1), 1, atol=1e-5)
    np.testing.assert_allclose((rays[..., :3] * rays[..., 3:]).sum(-1), 0, atol=1e-5)
    np.testing.assert_allclose(
        geometry.plucker_rays(motion @ views, tan_half_fov, motion @ views[2], GRID, 420), rays, atol=1e-4
    )


def test_the_projection_is_the_same_on_the_host_and_sees_only_the_frustum(rng):
    camera = cameras(rng)[0]
    x, y = rng.uniform(-2, 2, (2, 200))
    depth = rng.uniform(-50, 900, 200)
    points = camera[:3, 3] + geometry.rotate(camera[:3, :3], depth[:, None] * np.stack([x, 0.625 * y, 1 + 0 * x], -1))
    on_host = geometry.project(np.asarray(camera), np.asarray(points), TANS)
    assert isinstance(on_host.x, np.ndarray)
    np.testing.assert_allclose(on_host, geometry.project(camera, points, TANS), rtol=1e-4, atol=1e-3)
    np.testing.assert_array_equal(on_host.in_view, (depth > 1) & (np.abs(x) < 1) & (np.abs(y) < 1))
