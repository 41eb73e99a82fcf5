"""A video frame and its overlays as pictures for the page, which has a key to their colours."""

import base64
import io

import numpy as np
from PIL import Image

from wc_jax.game import Game

_FIELD_COLOUR = (255, 60, 255)
_NEAR = np.array([255, 220, 90])
_FAR = np.array([20, 20, 110])


def picture(pixels: np.ndarray) -> str:
    """Returns uint8 `pixels` [height, width, 3 or 4] in base64, as a JPEG or, with alpha, as a PNG."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "jpeg" if pixels.shape[-1] == 3 else "png", quality=90, subsampling=0)
    return base64.b64encode(file.getvalue()).decode()


def field_picture(coverage: np.ndarray) -> str:
    """Returns an overlay that is magenta where the player state field has `coverage` [h, w]."""
    colour = np.broadcast_to(_FIELD_COLOUR, (*coverage.shape, 3))
    return picture(np.concatenate([colour, 200 * coverage[..., None]], -1).astype(np.uint8))


def depth_picture(game: Game, depth: np.ndarray) -> str:
    """Returns an overlay of `depth` [rows, columns], from yellow to blue on a logarithmic scale."""
    share = np.log(depth.clip(game.body_width, game.far) / game.body_width) / np.log(game.far / game.body_width)
    colour = _NEAR + np.nan_to_num(share)[..., None] * (_FAR - _NEAR)
    return picture(np.insert(colour, 3, 210, -1).astype(np.uint8))
