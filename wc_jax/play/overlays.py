"""A block's video and overlays for the page. Each is a strip: one image with the frames one above the other."""

import base64
import io

import numpy as np
from PIL import Image

from wc_jax.game import Game

_FIELD_COLOUR = (255, 60, 255)
_NEAR = np.array([255, 220, 90])
_FAR = np.array([20, 20, 110])


def strip(frames: np.ndarray) -> str:
    """Returns uint8 `frames` [T, height, width, 3 or 4] as a data URL, of a JPEG or, with alpha, of a PNG."""
    file = io.BytesIO()
    kind = "jpeg" if frames.shape[-1] == 3 else "png"
    Image.fromarray(np.concatenate(list(frames))).save(file, kind, quality=90, subsampling=0)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def field_strip(coverage: np.ndarray) -> str:
    """Returns an overlay that is magenta where the player state field has `coverage` [frames, h, w]."""
    colour = np.broadcast_to(_FIELD_COLOUR, (*coverage.shape, 3))
    return strip(np.concatenate([colour, 200 * coverage[..., None]], -1).astype(np.uint8))


def depth_strip(game: Game, depth: np.ndarray) -> str:
    """Returns an overlay of `depth` [frames, rows, columns], from yellow to blue on a logarithmic scale."""
    share = np.log(depth.clip(game.body_width, game.far) / game.body_width) / np.log(game.far / game.body_width)
    colour = _NEAR + np.nan_to_num(share)[..., None] * (_FAR - _NEAR)
    return strip(np.insert(colour, 3, 210, -1).astype(np.uint8))
