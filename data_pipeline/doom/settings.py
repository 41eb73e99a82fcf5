"""The settings of a folder of recordings, which all of its matches share."""

import dataclasses

import numpy as np

from data_pipeline.doom import arena
from wc_jax.errors import InputError
from wc_jax.game import DEATHMATCH, DOOM, Game

MAX_PLAYERS = 8
"""The most players that the engine can start."""

SIZES = ((120, 160), (150, 200), (192, 256), (240, 320), (300, 400), (384, 512), (480, 640), (600, 800), (768, 1024))
"""The heights and widths of the engine's frames that have the game's field of view."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """What is played, and how it is filmed."""

    frames: int  # In a match.
    seed: int
    deathmatch: bool = False
    players: int = DOOM.players
    size: tuple[int, int] = SIZES[0]
    layouts: int = 1
    retextured: bool = False  # Whether every wall has the texture of some other, which gives a game to fine-tune on.

    def __post_init__(self) -> None:
        if not 2 <= self.players <= MAX_PLAYERS:
            raise InputError(f"--players: a match cannot have {self.players}; choose from 2 to {MAX_PLAYERS}")
        if self.size not in SIZES:
            sizes = ", ".join(f"{height} {width}" for height, width in SIZES)
            raise InputError(f"--size: the engine cannot draw {self.size[0]} {self.size[1]}; choose from {sizes}")

    def record(self) -> dict[str, object]:
        """Returns what a folder remembers of them. Defaults are left out, as in folders older than their setting."""
        values = {field.name: (getattr(self, field.name), field.default) for field in dataclasses.fields(self)}
        return {name: value for name, (value, default) in values.items() if value != default}

    @property
    def game(self) -> Game:
        """The game that is recorded."""
        game = DEATHMATCH if self.deathmatch else DOOM
        maps = (dataclasses.replace(game.maps[0], name=arena.layout_name(index)) for index in range(self.layouts))
        return dataclasses.replace(game, players=self.players, maps=tuple(maps))

    @property
    def teams(self) -> np.ndarray:
        """The index in `Game.teams` of each slot's team, [P]."""
        return np.arange(self.players) * len(DOOM.teams) // self.players

    def layout_of(self, match: int) -> int:
        """Returns the index of a match's layout. Held-out and training matches each take the layouts in turn."""
        held_out = DOOM.is_held_out(match)
        return sum(DOOM.is_held_out(earlier) == held_out for earlier in range(1, match)) % self.layouts
