"""Checking that the video really shows a point of the map, as the mesh knows nothing of a HUD, a weapon or smoke."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from wc_jax.world import geometry

_GRAY = np.array([0.2126, 0.7152, 0.0722])
_FREE_OF_HUD = np.array([[0.06, 0.12], [0.94, 0.78]])  # Two corners, as fractions of the width and the height.
_EXPOSED = 0.025, 0.975  # The range of gray values that are neither under- nor overexposed.
_FOOTPRINT = 17  # Samples along each side of a token's patch of surface.


class PosedImage(NamedTuple):
    """A video frame with the camera that took it."""

    camera: np.ndarray  # [4, 4]
    tan_half_fov: np.ndarray  # [2]
    picture: np.ndarray  # uint8 [height, width, 3]

    def locate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the pixel column and row [..., 2] of `points`, and whether each is in view and clear of the HUD."""
        point = geometry.project(self.camera, points, self.tan_half_fov)
        place = np.stack(point.pixel((1, 1)), -1)
        inside = point.in_front & ((_FREE_OF_HUD[0] < place) & (place < _FREE_OF_HUD[1])).all(-1)
        return place * self.picture.shape[1::-1], inside

    def measurable(self, points: np.ndarray) -> np.ndarray:
        """Returns whether each of `points` [n, 3] is in view, with well exposed texture in the pixels around it."""
        pixels, inside = self.locate(points)
        limits = np.array(self.picture.shape[1::-1])[:, None] - 1
        columns, rows = (pixels[inside].astype(int)[..., None] + np.arange(-4, 5)).clip(0, limits).swapaxes(0, 1)
        gray = self.picture[rows[:, :, None], columns[:, None]] @ _GRAY / 255
        mean = gray.mean((1, 2))
        inside[inside] = (_EXPOSED[0] < mean) & (mean < _EXPOSED[1]) & (gray.std((1, 2)) >= 0.015)
        return inside

    def read(self, points: np.ndarray, normal: np.ndarray) -> np.ndarray | None:
        """Returns the colours, from 0 to 1, of `points` [..., 3] on a plane with this `normal`.

        Returns None if any point is out of view, under the HUD or seen too obliquely.
        """
        pixels, inside = self.locate(points)
        lines = points - self.camera[:3, 3]
        if not inside.all() or (np.abs(lines @ normal) < 0.1 * np.linalg.norm(lines, axis=-1)).any():
            return None
        at = np.moveaxis(pixels[..., ::-1] - 0.5, -1, 0)
        return (
            np.stack([ndimage.map_coordinates(self.picture[..., c], at, float, 1, "nearest") for c in range(3)], -1)
            / 255
        )


def _cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.vdot(a, b) / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-12))


def _alike(a: np.ndarray, b: np.ndarray) -> bool:
    """Returns whether two RGB patches are textured, are well exposed, and agree in structure, edges and colour."""
    grays = np.stack([a @ _GRAY, b @ _GRAY])
    error = np.abs(a - b).mean(-1)
    slopes = [np.stack(np.gradient(ndimage.gaussian_filter(gray, 1))) for gray in grays]
    halves = slice(_FOOTPRINT // 2), slice(_FOOTPRINT // 2, None)
    return bool(
        grays.std((1, 2)).min() >= 0.02
        and ((grays < _EXPOSED[0]) | (grays > _EXPOSED[1])).mean((1, 2)).max() <= 0.1
        and _cosine(*(grays - grays.mean((1, 2), keepdims=True))) >= 0.85
        and _cosine(*slopes) >= 0.65
        and error.mean() <= 0.08
        and np.quantile(error, 0.9) <= 0.15
        and max(error[rows, columns].mean() for rows in halves for columns in halves) <= 0.1
        and (error > 0.2).mean() <= 0.05
    )


def token_matches(
    target: PosedImage, source: PosedImage, point: np.ndarray, normal: np.ndarray, grid: tuple[int, int]
) -> bool:
    """Returns whether the surface under one token of `target` looks the same in `source`.

    The token is centred on `point` [3], where the surface is taken to be a plane with this `normal`. `grid` is the
    token grid (h, w), which gives the token's size.
    """
    eye = target.camera[:3, 3]
    rotation = target.camera[:3, :3]
    centre = (point - eye) @ rotation
    down, across = (2 * np.indices((_FOOTPRINT, _FOOTPRINT)) + 1) / _FOOTPRINT - 1
    spread = np.stack(
        [across * target.tan_half_fov[0] / grid[1], down * target.tan_half_fov[1] / grid[0], 0 * down], -1
    )
    rays = (centre / centre[2] + spread) @ rotation.T
    with np.errstate(divide="ignore", invalid="ignore"):
        points = eye + rays * (((point - eye) @ normal) / (rays @ normal))[..., None]
        ours = target.read(points, normal)
        theirs = source.read(points, normal)
    return ours is not None and theirs is not None and _alike(ours, theirs)
