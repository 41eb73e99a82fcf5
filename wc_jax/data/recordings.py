"""A folder of recordings, which has the same layout for every game."""

import dataclasses
import hashlib
from collections.abc import Callable
from pathlib import Path

from wc_jax import formats
from wc_jax.data import layout, opencs2_lists
from wc_jax.data.layout import RoundId
from wc_jax.data.rounds import Round
from wc_jax.errors import InputError
from wc_jax.game import COUNTER_STRIKE, Game
from wc_jax.system.files import sha256

_SHORT_HASH = 12  # Hexadecimal digits. A bundle lists one hash for each of its training rounds.


@dataclasses.dataclass(frozen=True)
class Recordings:
    """The rounds in a folder of recordings, and the game that they are of."""

    root: Path
    game: Game
    roots: dict[RoundId, Path]  # The root under which each round lies.
    holds_out: bool = True  # If false, every round is a training round.
    reserved: frozenset[RoundId] = frozenset()  # Rounds that are held out, whatever their match.
    _table_hashes: dict[RoundId, str] = dataclasses.field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def open(cls, root: Path) -> "Recordings":
        """Finds the rounds in `root`.

        A folder without a game description must be OpenCS2's, of which only the paper's four maps are read.
        """
        described = (root / layout.GAME).is_file()
        found = layout.find_rounds(root)
        if not described and not layout.is_opencs2(root):
            raise InputError(f"{root}: not a folder of recordings (no {layout.GAME}); add that, or run `wc-jax record`")
        game = formats.read(root / layout.GAME, "recordings", Game).in_usual_units() if described else COUNTER_STRIKE
        unknown = {round_id.map for round_id in found} - {m.name for m in game.maps}
        if unknown and described:
            raise InputError(f"{root / layout.GAME}: maps does not list {', '.join(sorted(unknown))}; add it")
        if not (found := {round_id: place for round_id, place in found.items() if round_id.map not in unknown}):
            raise InputError(f"{root}: holds no folder like rounds/match_id=1/map_name=MAP/round=01; add some")
        return cls(root, game, found, reserved=frozenset() if described else opencs2_lists.reserved(root))

    @property
    def ids(self) -> tuple[RoundId, ...]:
        """The ids of all rounds, in sorted order."""
        return tuple(self.roots)

    def round(self, round_id: RoundId, on_bad_table: Callable[[InputError], None] | None = None) -> Round:
        """Returns the round with this id. `on_bad_table` is as in `Round`."""
        return Round(self.roots[round_id], self.game, round_id, on_bad_table)

    def split(self, *, held_out: bool) -> list[RoundId]:
        """Returns the ids of the held-out rounds, or else of the training rounds."""
        kept_out = {i for i in self.roots if self.holds_out and (self.game.is_held_out(i.match) or i in self.reserved)}
        return [i for i in self.roots if (i in kept_out) == held_out]

    def find(self, name: str | None) -> Round:
        """Returns the round that has this name, or lies in a folder of this name.

        Without a name, it returns the first held-out round, or the first round if none is held out.
        """
        named = [round_id for round_id, place in self.roots.items() if name in (str(round_id), place.name)]
        ids = named if name else self.split(held_out=True) or self.ids
        if not ids:
            raise InputError(
                f"{self.root}: has no round {name!r}; name one such as {', '.join(map(str, self.ids[:4]))}"
            )
        return self.round(ids[0])

    def _tick_hashes(self, round_id: RoundId) -> str:
        """Returns the hashes of a round's tick tables, one after another."""
        if round_id not in self._table_hashes:
            paths = sorted(round_id.folder(self.roots[round_id]).glob("player=*/ticks.*"))
            self._table_hashes[round_id] = "".join(map(sha256, paths))
        return self._table_hashes[round_id]

    def digest(self) -> str:
        """Returns a hash of the tick tables, which tells these rounds from others of the same names."""
        return hashlib.sha256("".join(map(self._tick_hashes, self.roots)).encode()).hexdigest()

    def play_hash(self, round_id: RoundId) -> str:
        """Returns a short hash of a round's tick tables, by which it is known under any name."""
        return hashlib.sha256(self._tick_hashes(round_id).encode()).hexdigest()[:_SHORT_HASH]

    def files(self, round_id: RoundId) -> dict[str, Path]:
        """Returns every file that is read for a round, by a name that does not depend on where the recordings lie."""
        root = self.roots[round_id]
        paths = {path for path in round_id.folder(root).glob("*") if path.suffix == ".json"}
        paths |= {round_id.file(root, slot, name) for slot in range(self.game.players) for name in layout.PLAYER_FILES}
        paths |= set(root.glob(f"maps/{round_id.map}*.glb"))
        return {path.relative_to(self.root).as_posix(): path for path in sorted(paths) if path.is_file()}

    def content_hash(self, round_id: RoundId) -> str:
        """Returns a hash of all of a round's files."""
        return hashlib.sha256("".join(map(sha256, self.files(round_id).values())).encode()).hexdigest()
