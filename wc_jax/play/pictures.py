"""A block's pictures for the page. Each is one image, with the frames one above the other."""

import base64
import functools
import io

import jax
import numpy as np
from PIL import Image

from wc_jax.client.program import State, Weights
from wc_jax.game import Game
from wc_jax.spec import ModelSpec
from wc_jax.world.field import player_field

_FIELD_COLOUR, _NEAR, _FAR = (255, 60, 255), np.array([255, 220, 90]), np.array([20, 20, 110])


def strip(frames: np.ndarray) -> str:
    """A data URL of uint8 `frames` [T, height, width, 3 or 4]."""
    file, kind = io.BytesIO(), "jpeg" if frames.shape[-1] == 3 else "png"
    Image.fromarray(np.concatenate(list(frames))).save(file, kind, quality=90, subsampling=0)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


@functools.partial(jax.jit, static_argnums=0)
def insides(spec: ModelSpec, weights: Weights, state: State) -> tuple[jax.Array, jax.Array]:
    """Of the latest block: the field's coverage [4, h, w] at the first step, and the depth [16, rows, columns]."""
    assert state.depths is not None
    frames, seat = state.client.latest, state.client.seat
    weapons, options = weights.generator["state_injector"]["weapon_embedding"], spec.conditioning.field
    given = frames.players, frames.visible, seat.teams, seat.slot, weapons
    field = player_field(spec.game, options, *given, grid=spec.token_grid, block_causal=True)
    return field[..., 0], jax.lax.collapse(state.depths.recent[-len(field) :], 0, 2)


def field_strip(coverage: np.ndarray) -> str:
    colour = np.broadcast_to(_FIELD_COLOUR, (*coverage.shape, 3))
    return strip(np.concatenate([colour, 200 * coverage[..., None]], -1).astype(np.uint8))


def depth_strip(game: Game, depth: np.ndarray) -> str:
    share = np.log(depth.clip(game.body_width, game.far) / game.body_width) / np.log(game.far / game.body_width)
    colour = _NEAR + np.nan_to_num(share)[..., None] * (_FAR - _NEAR)
    return strip(np.insert(colour, 3, 210, -1).astype(np.uint8))
