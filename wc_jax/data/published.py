"""Finding recordings by name: a folder, the shipped rounds, or the rounds that the authors publish on the Hub."""

from pathlib import Path

from wc_jax.data.recordings import Recordings
from wc_jax.errors import InputError
from wc_jax.weights import bundle, hub

_SECONDS = {"dust2_r16": 30, "mirage_r16": 30, "ancient_r02": 60}


def _is_data_set(name: str) -> bool:
    return name.startswith(f"{hub.SCHEME}datasets/")


def usual_round(data: str) -> str | None:
    """Returns the round to fetch from the Hub if none is named. A folder needs none."""
    return "mirage_r16" if hub.is_address(data) and not _is_data_set(data) else None


def usual_seconds(round: str) -> int:
    """Returns for how long the authors play a published round. That of any other is 20 s."""
    return _SECONDS.get(round, 20)


def reference_video(round_root: Path) -> Path | None:
    """Returns the authors' own video of the published round in that folder, if it has been downloaded."""
    path = round_root.parent.parent / "expected" / f"{round_root.name}.mp4"
    return path if round_root.parent.name == "data" and path.exists() else None


def require_round(name: str, round: str | None) -> None:
    """Raises an error unless the repository `name` publishes that round, or any round if none is named."""
    if _is_data_set(name):
        return
    rounds = sorted({file.split("/")[2] for file in hub.listing(name) if file.startswith("examples/data/")})
    if not rounds:
        raise InputError(f"{name}: has no published rounds; name a folder of recordings as the data")
    if round and round not in rounds:
        raise InputError(f"{name}: has no round {round!r}; name one of {', '.join(rounds)}")


def open_recordings(name: str, *, round: str | None = None) -> Recordings:
    """Opens recordings. From the Hub it fetches the published `round` with its authors' video, or else all rounds.

    A data set on the Hub is fetched whole. It is the folder that the address names, or else the authors' `eval`.
    """
    if not hub.is_address(name):
        return Recordings.open(bundle.locate(name))
    if _is_data_set(name):
        inside = name.rstrip("/").removeprefix(hub.repository(name)).strip("/") or "eval"
        files = list(hub.listing(f"{hub.repository(name).rstrip('/')}/{inside}").values())
        return Recordings.open(hub.fetch(files)[0].parents[files[0].name.count("/")] / inside)
    require_round(name, round)
    wanted = (f"examples/data/{round}/", f"examples/expected/{round}.mp4") if round else ("examples/data/",)
    files = [file for file in hub.listing(name).values() if file.name.startswith(wanted)]
    return Recordings.open(hub.fetch(files)[0].parents[files[0].name.count("/")])
