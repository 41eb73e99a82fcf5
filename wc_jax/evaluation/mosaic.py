"""The video of a session: every client's view, enlarged and tiled, beside a map of the players."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from wc_jax.arrays import Array
from wc_jax.game import Game
from wc_jax.system import video
from wc_jax.world.players import PlayerState

_VIEW_HEIGHT = 240
_GAP = 4
_MARGIN = 20
_CAPTION = 28
_SMOOTH = 2  # The map is drawn this much larger, and reduced.
_BACKGROUND = (22, 24, 28)
_WALL = (170, 175, 185)
_SUITS = {"green": (70, 190, 80), "red": (225, 70, 65)}
_OTHER_COLOURS = (235, 170, 50), (80, 150, 240)


def team_colours(game: Game, teams: np.ndarray) -> list[tuple[int, int, int]]:
    """Returns an RGB colour for each slot, given the slots' `teams` [P]."""
    colours = {t.id: _SUITS.get(t.suit or "", _OTHER_COLOURS[i % 2]) for i, t in enumerate(game.teams)}
    return [colours.get(team, _WALL) for team in teams.tolist()]


class FloorPlan(NamedTuple):
    """A map as it is seen from above."""

    walls: np.ndarray  # [n, 2, 2]: line segments
    reach: np.ndarray  # [m, 2]: other points that it covers

    def square(self, game: Game) -> tuple[np.ndarray, float]:
        """Returns the centre and the side of a square that holds the whole plan."""
        points = np.concatenate([self.walls.reshape(-1, 2), self.reach])
        return (points.min(0) + points.max(0)) / 2, float(max(np.ptp(points, axis=0).max(), game.body_width))


class Mosaic:
    """The views of the clients in `slots`, each of `size`, tiled beside the floor `plan`.

    Its own `size` is the height and width of the frames that it draws.
    """

    def __init__(
        self, game: Game, slots: list[int], teams: np.ndarray, *, size: tuple[int, int], plan: FloorPlan
    ) -> None:
        self._game = game
        self._slots = slots
        self._view = 2 * round(_VIEW_HEIGHT * size[1] / size[0] / 2), _VIEW_HEIGHT
        self._columns = math.ceil(math.sqrt(len(slots)))
        self._side = math.ceil(len(slots) / self._columns) * (_VIEW_HEIGHT + _GAP) - _GAP
        self.size = self._side, self._columns * (self._view[0] + _GAP) + self._side

        self._colours = team_colours(game, teams)
        self._label_font = ImageFont.load_default(16)
        self._map_font = ImageFont.load_default(15 * _SMOOTH)

        self._centre, extent = plan.square(game)
        self._scale = _SMOOTH * (self._side - 2 * _MARGIN) / extent
        self._plan = Image.new("RGB", (_SMOOTH * self._side,) * 2, _BACKGROUND)
        for wall in plan.walls:
            ImageDraw.Draw(self._plan).line(self._on_map(wall).ravel().tolist(), _WALL, 2 * _SMOOTH)

    def _on_map(self, points: Array) -> np.ndarray:
        return np.subtract(points, self._centre) * (self._scale, -self._scale) + _SMOOTH * self._side / 2

    def _map(self, states: PlayerState) -> Image.Image:
        plan = self._plan.copy()
        pen = ImageDraw.Draw(plan, "RGBA")
        half_view = math.degrees(math.atan(self._game.tan_h))
        places = self._on_map(states.position[:, :2]).tolist()
        living: list[tuple] = [
            (slot, *places[slot], float(states.yaw[slot])) for slot, alive in enumerate(states.alive) if alive
        ]
        for slot, x, y, yaw in living:
            r = _SMOOTH * self._side / 7
            pen.pieslice((x - r, y - r, x + r, y + r), -yaw - half_view, half_view - yaw, (*self._colours[slot], 55))
        for slot, x, y, _ in living:
            r = 10 * _SMOOTH
            pen.ellipse((x - r, y - r, x + r, y + r), self._colours[slot])
            pen.text((x, y), str(slot), "white", self._map_font, "mm")
        return plan.reduce(_SMOOTH)

    def draw(self, views: np.ndarray, states: PlayerState) -> np.ndarray:
        """Returns one uint8 frame, from the clients' `views` [N, height, width, 3] and all players' `states` [P]."""
        canvas = Image.new("RGB", self.size[::-1], _BACKGROUND)
        pen = ImageDraw.Draw(canvas)
        for index, (slot, view) in enumerate(zip(self._slots, views, strict=True)):
            row, column = divmod(index, self._columns)
            x = column * (self._view[0] + _GAP)
            y = row * (self._view[1] + _GAP)
            if self._game.respawns and not states.alive[slot]:  # No model has learnt what the dead see.
                pen.text((x + self._view[0] / 2, y + self._view[1] / 2), "Dead", "white", self._label_font, "mm")
            else:
                canvas.paste(Image.fromarray(view).resize(self._view, Image.Resampling.BICUBIC), (x, y))
            pen.ellipse((x + 6, y + 6, x + 28, y + 28), self._colours[slot])
            pen.text((x + 17, y + 17), str(slot), "white", self._label_font, "mm")
        canvas.paste(self._map(states), (self.size[1] - self._side, 0))
        return np.asarray(canvas)


class MosaicWithReference:
    """A mosaic above another video of the same round, frame for frame. If that video ends, its last frame stays."""

    def __init__(self, mosaic: Mosaic, path: Path, title: str) -> None:
        height, width = mosaic.size
        found = video.describe(path)
        scale = min(width / found.size[1], 2 * height / found.size[0])
        size = 2 * int(scale * found.size[0] / 2), 2 * int(scale * found.size[1] / 2)
        self._mosaic = mosaic
        self._title = title
        self.size = (height + _CAPTION + size[0], width)
        self._frames = video.Reader(path).pictures(size, found.frames)
        self._frame = np.zeros((*size, 3), np.uint8)

    def draw(self, views: np.ndarray, states: PlayerState) -> np.ndarray:
        """Returns the frame of `Mosaic.draw` above the reference video's next frame."""
        canvas = Image.new("RGB", self.size[::-1], _BACKGROUND)
        top = self._mosaic.size[0]
        self._frame = next(self._frames, self._frame)
        canvas.paste(Image.fromarray(self._mosaic.draw(views, states)))
        ImageDraw.Draw(canvas).text((6, top + _CAPTION / 2), self._title, "white", ImageFont.load_default(16), "lm")
        canvas.paste(Image.fromarray(self._frame), (0, top + _CAPTION))
        return np.asarray(canvas)
