"""A folder of recordings. One reader serves every game."""

import dataclasses
import hashlib
from collections.abc import Callable
from pathlib import Path

from wc_jax import formats
from wc_jax.data import layout
from wc_jax.data.layout import RoundId
from wc_jax.data.rounds import Round
from wc_jax.errors import InputError
from wc_jax.files import sha256
from wc_jax.game import COUNTER_STRIKE, Game


@dataclasses.dataclass(frozen=True)
class Recordings:
    root: Path
    game: Game
    roots: dict[RoundId, Path]  # Of each round.
    holds_out: bool = True

    @classmethod
    def open(cls, root: Path) -> "Recordings":
        """Without a game description, the folder must be OpenCS2's, of which the paper's four maps are read."""
        described = (root / layout.GAME).is_file()
        found = layout.find_rounds(root)
        if not described and not layout.is_opencs2(root):
            raise InputError(f"{root}: not a folder of recordings (no {layout.GAME}); add that, or run `wc-jax record`")
        game = formats.read(root / layout.GAME, "recordings", Game) if described else COUNTER_STRIKE
        unknown = {round_id.map for round_id in found} - {m.name for m in game.maps}
        if unknown and described:
            raise InputError(f"{root / layout.GAME}: maps does not list {', '.join(sorted(unknown))}; add it")
        if not (found := {round_id: place for round_id, place in found.items() if round_id.map not in unknown}):
            raise InputError(f"{root}: holds no folder like rounds/match_id=1/map_name=MAP/round=01; add some")
        return cls(root, game, found)

    @property
    def ids(self) -> tuple[RoundId, ...]:
        return tuple(self.roots)

    def round(self, round_id: RoundId, on_bad_table: Callable[[InputError], None] | None = None) -> Round:
        return Round(self.roots[round_id], self.game, round_id, on_bad_table)

    def split(self, *, held_out: bool) -> list[RoundId]:
        return [i for i in self.roots if (self.holds_out and self.game.is_held_out(i.match)) == held_out]

    def find(self, name: str | None) -> Round:
        """The round of this name, or in a folder of this name; without one, the first that is held out."""
        named = [round_id for round_id, place in self.roots.items() if name in (str(round_id), place.name)]
        ids = named if name else self.split(held_out=True) or self.ids
        if not ids:
            raise InputError(
                f"{self.root}: has no round {name!r}; name one such as {', '.join(map(str, self.ids[:4]))}"
            )
        return self.round(ids[0])

    def digest(self) -> str:
        """Tells these rounds from others of the same names, by their tick tables."""
        folders = (round_id.folder(place) for round_id, place in self.roots.items())
        paths = (path for folder in folders for path in sorted(folder.glob("player=*/ticks.*")))
        return hashlib.sha256("".join(map(sha256, paths)).encode()).hexdigest()
