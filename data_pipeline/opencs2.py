"""Fetching part of OpenCS2 (Julien Blanchon, CC BY 4.0), by map and number of matches."""

import dataclasses
import re
import sys
from pathlib import Path

import huggingface_hub as hf
import pyarrow.compute as pc
import pyarrow.parquet as pq
from huggingface_hub.utils import disable_progress_bars
from tqdm import tqdm

from wc_jax.data import layout
from wc_jax.errors import InputError
from wc_jax.game import COUNTER_STRIKE
from wc_jax.system.files import lock_workdir, read_json, require_space, write_json
from wc_jax.weights import hub, release
from wc_jax.weights.hub import fetch_errors

REPO = "blanchon/opencs2_dataset"
_PIN = "opencs2.json"
_TICK_BYTES = 150_000  # An estimate of a tick table's size, as the index has only the videos' sizes.
_FILE = re.compile(r"rounds/match_id=\d+/map_name=\w+/round=\d+/player=\d+/(video\.mp4|ticks\.parquet)$")


@dataclasses.dataclass(frozen=True)
class Subset:
    """The chosen matches of OpenCS2 at one commit of its repository, and the folder `out` that they go into."""

    out: Path
    commit: str
    matches: int
    missing: dict[str, int]  # The files that are not here yet, with their sizes.

    def download(self) -> None:
        """Downloads the missing files, with a progress bar."""
        disable_progress_bars()
        with tqdm(desc="Downloading", total=sum(self.missing.values()), unit="B", unit_scale=True) as progress:
            for name, size in self.missing.items():
                _download(self.out, self.commit, name)
                progress.update(size)


def _download(out: Path, commit: str, name: str) -> None:
    with fetch_errors(f"{REPO}/{name}"):
        hf.HfApi().hf_hub_download(REPO, name, repo_type="dataset", revision=commit, local_dir=out)


def choose(out: Path, maps: list[str], matches: int, held_out: int) -> Subset:
    """Fetches the index, and chooses each map's first `matches` training matches and first `held_out` held-out ones.

    The first call pins the repository's commit in `out`, so that later calls see the same data.
    """
    if not (out / _PIN).exists():
        with fetch_errors(REPO):
            commit = hf.HfApi().dataset_info(REPO, expand=["sha"]).sha
        write_json(out / _PIN, commit)
    commit = read_json(out / _PIN, str)
    path = out / layout.OPENCS2_INDEX
    if not path.exists():
        _download(out, commit, layout.OPENCS2_INDEX)
    if not (out / layout.RESERVE).exists():  # So that nothing trains on the rounds that the authors evaluate on.
        (manifest,) = hub.fetch(list(hub.listing(f"{hub.SCHEME}{release.DATA_REPO}/{layout.RESERVE}").values()))
        write_json(out / layout.RESERVE, read_json(manifest, dict))
    index = pq.read_table(path, columns=["match_id", "map_name", "media_bytes", "video", "ticks_parquet_path"])
    files = {}
    count = 0
    for name in maps:
        rows = index.filter(pc.equal(index["map_name"], name)).to_pylist()
        ids = sorted({int(row["match_id"]) for row in rows})
        train, test = ([i for i in ids if COUNTER_STRIKE.is_held_out(i) == kind] for kind in (False, True))
        count += len(wanted := {*train[:matches], *test[:held_out]})
        for row in (row for row in rows if int(row["match_id"]) in wanted):
            for address, size in (row["video"]["path"], row["media_bytes"]), (row["ticks_parquet_path"], _TICK_BYTES):
                if not (match := _FILE.search(address)):
                    raise InputError(f"{path}: lists {address}, which is not in the known layout; upgrade wc_jax")
                files[match[0]] = size
    return Subset(out, commit, count, {name: size for name, size in files.items() if not (out / name).exists()})


def fetch(out: Path, *, matches: int, held_out: int, maps: list[str] | None, ask: bool) -> None:
    """Downloads that many training and held-out matches of each of `maps` into `out`.

    It prints the size of the download first and, if `ask` is set, asks whether to go on.
    """
    known = [m.name for m in COUNTER_STRIKE.maps]
    if unknown := set(maps or []) - set(known):
        raise InputError(f"--maps: the model has no map {min(unknown)}; choose from {', '.join(known)}")
    with lock_workdir(out, "fetch.json", {"data set": REPO}):
        subset = choose(out, maps or known, matches, held_out)
        size = sum(subset.missing.values())
        print(
            f"{subset.matches} matches on these maps: {len(subset.missing)} files and {size / 1e9:.2f} GB to download"
        )
        require_space({out: size})
        if size and ask and not (sys.stdin.isatty() and input("Download them? [y/N] ").lower() in ("y", "yes")):
            raise InputError("nothing but the index was downloaded; pass --yes to download the rest")
        subset.download()
    print(f"The recordings are in {out}. OpenCS2 is by Julien Blanchon, under CC BY 4.0; credit it in what you derive.")
