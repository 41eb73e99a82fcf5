"""Where things lie in a folder of recordings: the OpenCS2 layout, plus a game description, meshes and labels.

The authors keep OpenCS2 in `opencs2/`, with their labels and latents in folders beside it. That is read too.
"""

import dataclasses
import re
from pathlib import Path

GAME = "game.json"
OPENCS2_INDEX = "index/pov_rounds.parquet"

_ROUND = re.compile(r"match_id=(\d+)/map_name=([^/]+)/round=(\d+)")
_AUTHORS = {
    "visibility.npz": ["vislabels"],
    "flash.npz": ["obslabels/flashlabels"],
    "scope.npz": ["obslabels/scopelabels"],
    "latents.npz": ["latents", "first_latents"],
}


def _rounds(root: Path) -> Path:
    return root / "opencs2" / "rounds" if (root / "opencs2").is_dir() else root / "rounds"


@dataclasses.dataclass(frozen=True, order=True)
class RoundId:
    match: int
    map: str
    round: int

    def __str__(self) -> str:
        return f"{self.match}-{self.map}-r{self.round:02d}"

    def folder(self, root: Path) -> Path:
        return _rounds(root) / f"match_id={self.match}" / f"map_name={self.map}" / f"round={self.round:02d}"

    def player(self, root: Path, slot: int) -> Path:
        return self.folder(root) / f"player={slot:02d}"

    def file(self, root: Path, slot: int, name: str) -> Path:
        """The player's file of this name, or what stands for it."""
        own = self.player(root, slot) / name
        others = [root / folder / f"{self}-p{slot:02d}.npz" for folder in _AUTHORS.get(name, [])]
        if own.suffix == ".parquet":
            others.append(own.with_suffix(".csv"))
        return next((path for path in (own, *others) if path.exists()), own)


def find_rounds(root: Path) -> dict[RoundId, Path]:
    """Each round and its root, which for the authors' published rounds is a folder for each."""
    found: dict[RoundId, Path] = {}
    for place in (root, *root.glob("examples/data/*")):
        names = (path.relative_to(_rounds(place)).as_posix() for path in _rounds(place).glob("*/*/round=*"))
        found |= {RoundId(int(m[1]), m[2], int(m[3])): place for m in map(_ROUND.fullmatch, names) if m}
    return dict(sorted(found.items()))


def is_opencs2(root: Path) -> bool:
    return any((root / name).exists() for name in (OPENCS2_INDEX, "opencs2", "examples/data"))


def mesh_path(root: Path, map_name: str) -> Path:
    return root / "maps" / f"{map_name}.glb"
