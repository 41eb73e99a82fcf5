"""The models that come with the package. Each is for one game, and has a state bundle and a few recorded rounds."""

import re
from typing import NamedTuple

from wc_jax.game import DEATHMATCH, DOOM, Game
from wc_jax.weights import bundle


class Shipped(NamedTuple):
    """A shipped model's game, and the names of its folders."""

    game: Game
    model: str
    state: str
    rounds: str


MODELS = {
    "doom": Shipped(DOOM, bundle.DEFAULT, "shipped:state", bundle.ROUNDS),
    "mini": Shipped(DEATHMATCH, "shipped:mini/stage3", "shipped:mini/state", "shipped:mini/rounds"),
}
"""They are listed by the names that stand for them wherever a bundle can be named."""


def bundle_name(name: str) -> str:
    """Returns the bundle that `name` stands for, which is `name` itself unless it is one of `MODELS`."""
    return MODELS[name].model if name in MODELS else name


def for_game(game: Game) -> Shipped:
    """Returns what is shipped for `game`. Any other game gets Doom's, and so an error that says how they differ."""
    return next((shipped for shipped in MODELS.values() if shipped.game.name == game.name), MODELS["doom"])


def model_of_rounds(name: str) -> str | None:
    """Returns the bundle that was shipped with the recordings `name`, or None if those are not shipped ones."""
    source, _, folder = name.partition(":")
    if re.fullmatch(r"shipped(@\w+)?", source):
        for shipped in MODELS.values():
            if shipped.rounds == f"shipped:{folder}":
                return shipped.model.replace("shipped", source)
    return None
