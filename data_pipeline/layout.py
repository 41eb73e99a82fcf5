"""Where things lie in a folder of recordings: the OpenCS2 layout, plus a game description and map meshes."""

import dataclasses
import re
from pathlib import Path

FORMAT = 1
GAME = "game.json"

_ROUND = re.compile(r"match_id=(\d+)/map_name=([^/]+)/round=(\d\d+)")


@dataclasses.dataclass(frozen=True, order=True)
class RoundId:
    match: int
    map: str
    round: int

    def __str__(self) -> str:
        return f"{self.match}-{self.map}-r{self.round:02d}"

    def folder(self, root: Path) -> Path:
        return root / "rounds" / f"match_id={self.match}" / f"map_name={self.map}" / f"round={self.round:02d}"

    def player(self, root: Path, slot: int) -> Path:
        return self.folder(root) / f"player={slot:02d}"


def find_rounds(root: Path) -> list[RoundId]:
    names = (path.relative_to(root / "rounds").as_posix() for path in root.glob("rounds/*/*/round=*"))
    return sorted(RoundId(int(m[1]), m[2], int(m[3])) for m in map(_ROUND.fullmatch, names) if m)


def mesh_path(root: Path, map_name: str) -> Path:
    return root / "maps" / f"{map_name}.glb"
