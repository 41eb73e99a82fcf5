"""`wc-jax fetch`."""

import sys
from pathlib import Path

from data_pipeline import opencs2
from wc_jax.errors import InputError
from wc_jax.files import claim
from wc_jax.game import COUNTER_STRIKE
from wc_jax.weights.hub import require_space


def fetch(out: Path, matches: int, held_out: int = 1, maps: list[str] | None = None, yes: bool = False) -> None:
    known = [m.name for m in COUNTER_STRIKE.maps]
    if unknown := set(maps or []) - set(known):
        raise InputError(f"--maps: the model has no map {min(unknown)}; choose from {', '.join(known)}")
    with claim(out, "fetch.json", {"data set": opencs2.REPO}):
        subset = opencs2.choose(out, maps or known, matches, held_out)
        size = sum(subset.missing.values())
        print(
            f"{subset.matches} matches on these maps: {len(subset.missing)} files and {size / 1e9:.2f} GB to download"
        )
        require_space(out, size)
        if size and not yes and not (sys.stdin.isatty() and input("Download them? [y/N] ").lower() in ("y", "yes")):
            raise InputError("nothing but the index was downloaded; pass --yes to download the rest")
        subset.download()
    print(f"The recordings are in {out}. OpenCS2 is by Julien Blanchon, under CC BY 4.0; credit it in what you derive.")
