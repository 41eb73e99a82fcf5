"""Resolves the paths that users give, `~` and Cloud Storage URLs included, to local ones."""

import os
import re
from pathlib import Path

from wc_jax.errors import InputError

_MOUNTS = Path("/proc/mounts")

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
"""The training scripts and their configs, which only a clone has."""


def cache_folder() -> Path:
    """Returns this package's folder in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "wc_jax"


def script_path(stage: int | str) -> Path:
    """Returns the script that trains a `stage`, or with "state" the state model."""
    (path,) = EXPERIMENTS.glob("train_state_model.py" if stage == "state" else f"stage{stage}_*.py")
    return path


def is_bucket(text: str) -> bool:
    """Returns whether `text` is a Cloud Storage URL."""
    return text.startswith("gs://")


def local_path(text: str | Path) -> Path:
    """Expands `~`, and finds `gs://BUCKET/PATH` under that bucket's Cloud Storage FUSE mount.

    Runs and training sets rename folders and memory-map files, which a mount can do and the bucket's own API cannot.
    """
    if not (match := re.fullmatch(r"gs://([^/]+)/*(.*)", str(text))):
        return Path(text).expanduser()
    for line in _MOUNTS.read_text().splitlines() if _MOUNTS.exists() else []:
        source, folder, kind = line.split()[:3]
        if (source, kind) == (match[1], "fuse.gcsfuse"):
            return Path(folder.replace(r"\040", " ")) / match[2]
    raise InputError(
        f"{text}: its bucket is not mounted; run "
        f"`mkdir -p ~/gcs && gcsfuse --implicit-dirs --metadata-cache-ttl-secs=0 {match[1]} ~/gcs`"
    )
