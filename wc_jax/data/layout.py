"""The paths in a folder of recordings: the OpenCS2 layout, plus a game description, meshes and labels.

The authors' layout is read too. It keeps OpenCS2 in `opencs2/`, with labels and latents in folders beside it.
"""

import dataclasses
import re
from pathlib import Path

GAME = "game.json"
PLAYER_FILES = "video.mp4", "ticks.parquet", "visibility.npz", "depth.npz", "flash.npz", "scope.npz", "latents.npz"
OPENCS2_INDEX = "index/pov_rounds.parquet"
RESERVE = "eval/manifest.json"

_ROUND = re.compile(r"match_id=(\d+)/map_name=([^/]+)/round=(\d+)")
_VIDEO_NAMES = "video.mp4", "video.mkv", "video.mov", "video.webm"
# The folders in which the authors keep each kind of file.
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
    """The match, the map and the number that identify a round."""

    match: int
    map: str
    round: int

    def __str__(self) -> str:
        return f"{self.match}-{self.map}-r{self.round:02d}"

    def folder(self, root: Path) -> Path:
        """Returns the round's folder in the recordings at `root`."""
        return _rounds(root) / f"match_id={self.match}" / f"map_name={self.map}" / f"round={self.round:02d}"

    def player(self, root: Path, slot: int) -> Path:
        """Returns the folder of the player in `slot`."""
        return self.folder(root) / f"player={slot:02d}"

    def file(self, root: Path, slot: int, name: str) -> Path:
        """Returns the path of a player's file of this name.

        If only a stand-in exists, in the authors' layout or in another format, it returns that instead.
        """
        own = self.player(root, slot) / name
        others = [root / folder / f"{self}-p{slot:02d}.npz" for folder in _AUTHORS.get(name, [])]
        if own.suffix == ".parquet":
            others.append(own.with_suffix(".csv"))
        if own.suffix == ".mp4" and not own.exists():
            others += sorted(x for x in own.parent.glob("*") if x.name.lower() in _VIDEO_NAMES)
        return next((path for path in (own, *others) if path.exists()), own)


def find_rounds(root: Path) -> dict[RoundId, Path]:
    """Returns the id and the root of each round under `root`. Each published round has a root of its own."""
    found: dict[RoundId, Path] = {}
    for place in (root, *root.glob("examples/data/*")):
        names = (path.relative_to(_rounds(place)).as_posix() for path in _rounds(place).glob("*/*/round=*"))
        found |= {RoundId(int(m[1]), m[2], int(m[3])): place for m in map(_ROUND.fullmatch, names) if m}
    return dict(sorted(found.items()))


def is_opencs2(root: Path) -> bool:
    """Returns whether `root` holds OpenCS2, as it is downloaded or as the authors keep or publish it."""
    return any((root / name).exists() for name in (OPENCS2_INDEX, "opencs2", "examples/data"))


def mesh_path(root: Path, map_name: str) -> Path:
    """Returns the path of a map's mesh, which may not exist."""
    return root / "maps" / f"{map_name}.glb"
