"""The models that come with the package. Each is for one game, and has a state bundle and a few recorded rounds."""

import re
from typing import NamedTuple

from wc_jax.game import DOOM, Game
from wc_jax.weights import bundle


class Shipped(NamedTuple):
    """A shipped model's game, and the names of its folders."""

    game: Game
    model: str
    state: str
    rounds: str


MODELS = {
    "doom": Shipped(DOOM, bundle.DEFAULT, "shipped:state", bundle.ROUNDS),
}
"""They are listed by the names that stand for them wherever a bundle can be named."""


def bundle_name(name: str) -> str:
    """Returns the bundle that `name` stands for, which is `name` itself unless it is one of `MODELS`."""
    return MODELS[name].model if name in MODELS else name


def for_game(game: Game) -> Shipped:
    """Returns what is shipped for `game`. Any other game gets Doom's, and so an error that says how they differ."""
    return next((shipped for shipped in MODELS.values() if shipped.game.name == game.name), MODELS["doom"])


def is_rounds(name: str) -> bool:
    """Returns whether `name` stands for some shipped recordings."""
    return any(re.sub(r"^shipped@\w+", "shipped", name) == shipped.rounds for shipped in MODELS.values())
