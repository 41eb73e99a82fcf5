"""The sprites of a deathmatch: each team's weapon, the muzzle flash, and Freedoom's player as it fires and falls.

Nothing that is added here is green or red, because evaluation finds players by those colours. Nothing is blue either,
since blue blurs into red against a brown wall.
"""

from collections.abc import Iterator, Mapping

import numpy as np
from PIL import Image, ImageDraw

from data_pipeline.doom.wads import CLEAR, Picture

WEAPON_SPRITES = {"steel": "STEL", "brass": "BRAS"}
"""The sprite of each weapon in its holder's view. Frame A is at rest, and frame B fires."""

FIRING_SPRITE = "SHOT"
FALLING_SPRITE = "FALL"
FALL = "HIJKLM"
"""The frames of a fall, of which each shows for one video frame. The last is the corpse."""

_SIDE = 96  # Of the square on which a sprite is drawn.
_FLASH = (255, 219, 67), (255, 255, 255)
_FEET = 48, 80  # The column and the row of a firing player's origin.
# By the side from which a player is seen: the flash's column and row from its feet, and its radius.
_MUZZLES = {"1": (0, -35, 11), "2E8": (-22, -37, 12), "3E7": (-30, -37, 12), "4E6": (-24, -38, 13), "5": (0, -45, 24)}
_FROM_BEHIND = "4E6", "5"
_WEAPON_ORIGIN = _SIDE // 2 - 160, _SIDE - 168  # This puts the square at the bottom of the screen, in the middle.
_SUIT = range(112, 128)  # The entries of the palette that take a team's colour.
_BLOOD = *range(32, 48), *range(176, 192)
_FALL_SHADES = 1.0, 1.0, 0.9, 0.75, 0.6, 0.5  # A corpse is dark, to stand out from the grey floor.
_WITHOUT_TEAM = "LM"  # The field does not say to which team a corpse belongs, so its suit fades to grey.


def _nearest(palette: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """Returns the index in `palette` [256, 3] of the nearest entry to each of `colours` [..., 3]."""
    return np.square(colours[..., None, :].astype(float) - palette).sum(-1).argmin(-1)


def _indexed(palette: np.ndarray, image: Image.Image) -> np.ndarray:
    """Returns an RGBA image as `Picture.pixels`."""
    colours, places = np.unique(np.asarray(image).reshape(-1, 4), axis=0, return_inverse=True)
    return np.where(colours[:, 3] > 0, _nearest(palette, colours[:, :3]), CLEAR)[places].reshape(_SIDE, _SIDE)


def _flash(column: int, row: int, radius: int) -> Image.Image:
    """Draws a yellow star with a white core."""
    image = Image.new("RGBA", (_SIDE, _SIDE))
    corners = np.arange(16)
    star = radius * np.where(corners % 2, 0.68, 1) * np.exp(2j * np.pi * corners / len(corners))
    for colour, scale in zip(_FLASH, (1, 0.6), strict=True):
        ImageDraw.Draw(image).polygon([(column + x.real, row + x.imag) for x in scale * star], colour)
    return image


def _weapon(name: str, *, firing: bool) -> Image.Image:
    """Draws a weapon as its holder sees it. One is a black wedge with a white rib, and the other has two barrels."""
    image = _flash(48, 66, 21) if firing else Image.new("RGBA", (_SIDE, _SIDE))
    pen = ImageDraw.Draw(image)
    if name == "steel":
        pen.polygon([(24, 96), (40, 68), (55, 68), (71, 96)], (11, 11, 11))
        pen.polygon([(31, 96), (42, 70), (53, 70), (64, 96)], (43, 43, 43))
        pen.polygon([(43, 96), (46, 70), (49, 70), (52, 96)], (219, 219, 219))
    else:
        pen.polygon([(24, 96), (32, 68), (63, 68), (71, 96)], (31, 23, 11))
        for side in (-1, 1):
            barrel = (3, 96), (2, 70), (13, 70), (20, 96)
            shine = (9, 96), (6, 70), (9, 70), (14, 96)
            for corners, colour in (barrel, (195, 155, 47)), (shine, (235, 219, 87)):
                pen.polygon([(47.5 + side * x, y) for x, y in corners], colour)
    return image


def _firing(palette: np.ndarray, aiming: Picture, side: str) -> Picture:
    """Returns a player who aims, with a flash at the muzzle. From behind, the flash is large enough to show."""
    column, row, radius = _MUZZLES[side]
    flash = _indexed(palette, _flash(_FEET[0] + column, _FEET[1] + row, radius))
    body = np.full_like(flash, CLEAR)
    height, width = aiming.pixels.shape
    body[_FEET[1] - aiming.top :, _FEET[0] - aiming.left :][:height, :width] = aiming.pixels
    front, back = (body, flash) if side in _FROM_BEHIND else (flash, body)
    return Picture(np.where(front == CLEAR, back, front), *_FEET)


def _falling(palette: np.ndarray, original: Picture, frame: str) -> Picture:
    """Returns a frame of the fall, darkened and without blood."""
    colours = palette * _FALL_SHADES[FALL.index(frame)]
    greyed = [*_BLOOD, *(_SUIT if frame in _WITHOUT_TEAM else ())]
    colours[greyed] = colours[greyed].mean(-1, keepdims=True)
    entries = _nearest(palette, colours)
    if frame not in _WITHOUT_TEAM:
        entries[_SUIT] = _SUIT
    return original._replace(pixels=np.where(original.pixels == CLEAR, CLEAR, entries[original.pixels]))


def draw(freedoom: Mapping[str, bytes]) -> Iterator[tuple[str, Picture]]:
    """Yields the lump name and the picture of every sprite, given the lumps of Freedoom."""
    palette = np.frombuffer(freedoom["PLAYPAL"], np.uint8, 256 * 3).reshape(-1, 3)
    for name, sprite in WEAPON_SPRITES.items():
        for frame in "AB":
            yield f"{sprite}{frame}0", Picture(_indexed(palette, _weapon(name, firing=frame == "B")), *_WEAPON_ORIGIN)
    for side in _MUZZLES:
        yield f"{FIRING_SPRITE}E{side}", _firing(palette, Picture.decode(freedoom[f"PLAYE{side}"]), side)
    for frame in FALL:
        yield f"{FALLING_SPRITE}{frame}0", _falling(palette, Picture.decode(freedoom[f"PLAY{frame}0"]), frame)
