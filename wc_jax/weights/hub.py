"""Lists and fetches published files, from a folder or the Hugging Face Hub.

A repository is pinned to the commit that it had when it was first used.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub as hf
from huggingface_hub import constants
from tqdm import tqdm

from wc_jax.errors import InputError
from wc_jax.system.files import read_json, require_space, sha256, write_json
from wc_jax.system.paths import cache_folder, local_path
from wc_jax.weights import release

SCHEME = "hf://"
_DATASETS = "datasets/"
_ADDRESS = re.compile(r"hf://((?:datasets/)?\w[\w.-]*/\w[\w.-]*)(?:@(refs/\w+/[\w.-]+|[\w.-]+))?(?:/(.+))?")


def _in_hub_terms(repo: str) -> dict:
    """Returns the arguments by which `huggingface_hub` knows a repository of models or of data."""
    return {"repo_id": repo.removeprefix(_DATASETS), "repo_type": "dataset" if repo.startswith(_DATASETS) else "model"}


def is_address(name: str) -> bool:
    """Returns whether `name` is on the Hub, and not on this machine."""
    return name.startswith(SCHEME)


@contextlib.contextmanager
def fetch_errors(what: str) -> Iterator[None]:
    """Turns any error in this context into an `InputError` that says that `what` cannot be fetched."""
    try:
        yield
    except Exception as error:  # huggingface_hub passes on the errors of whichever HTTP client it uses.
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            raise InputError(
                f"{what}: is gated, private or misspelt; check its name, accept its terms on the Hub, and run "
                "`hf auth login`"
            ) from None
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"{what}: cannot be fetched ({cause}); check its name and the network, and run again"
        ) from None


@dataclasses.dataclass(frozen=True)
class File:
    """A published file, which is either `local` or in a `repo` on the Hub at a `commit`."""

    name: str
    size: int
    local: Path | None = None
    repo: str = ""
    commit: str = ""
    sha256: str | None = None  # As the Hub lists it, for large files.

    def __str__(self) -> str:
        return str(self.local or f"{SCHEME}{self.repo}/{self.name}")

    @property
    def path(self) -> Path | None:
        """The file's path on this machine, or None if it has yet to be downloaded."""
        found = self.local or hf.try_to_load_from_cache(
            **_in_hub_terms(self.repo), filename=self.name, revision=self.commit
        )
        return Path(found) if isinstance(found, str | Path) else None


def repository(address: str) -> str:
    """Returns the address of the whole repository in which `address` lies, with its revision."""
    match = _ADDRESS.fullmatch(address.rstrip("/"))
    return address[: match.start(3) - 1] if match and match[3] else address


def _cached_listing(repo: str, revision: str) -> tuple[str, list[tuple[str, int, str | None]]] | None:
    """Returns the commit and the files of a repository that the Hub's cache holds, as `hf download` leaves it."""
    cached = (
        x for x in hf.scan_cache_dir().repos if {"repo_id": x.repo_id, "repo_type": x.repo_type} == _in_hub_terms(repo)
    )
    for found in (x for own in cached for x in own.revisions if revision in (x.commit_hash, *x.refs)):
        rows = []
        for file in found.files:
            digest = file.blob_path.name if re.fullmatch("[0-9a-f]{64}", file.blob_path.name) else None
            rows.append((file.file_path.relative_to(found.snapshot_path).as_posix(), file.size_on_disk, digest))
        return found.commit_hash, sorted(rows)
    return None


def _repository_listing(address: str, repo: str, revision: str) -> tuple[str, list[tuple[str, int, str | None]]]:
    """Returns a repository's pinned commit, and the name, size and hash of each file. Offline, they are the cache's."""
    pin = cache_folder() / "pins" / f"{repo}@{revision}.json"
    if not pin.exists():
        try:
            with fetch_errors(address):
                info: Any = hf.HfApi().repo_info(**_in_hub_terms(repo), revision=revision, files_metadata=True)
        except InputError:
            if Path(constants.HF_HUB_CACHE).is_dir() and (cached := _cached_listing(repo, revision)):
                return cached
            raise
        # Some mirrors of the Hub give no sizes.
        write_json(pin, (info.sha, [(f.rfilename, f.size or 0, f.lfs and f.lfs.sha256) for f in info.siblings or []]))
    return read_json(pin, tuple[str, list[tuple[str, int, str | None]]])


def listing(address: str) -> dict[str, File]:
    """Returns the files of a folder or of `hf://[datasets/]OWNER/NAME[@REVISION]`, by name.

    The address may also be that of one file, or of a folder within a repository.
    """
    if not address.startswith(SCHEME):
        root = local_path(address)
        if not root.exists():
            raise InputError(f"{address}: does not exist; name a file, a folder or hf://OWNER/NAME")
        paths = [root] if root.is_file() else [*root.glob("*.*"), *root.glob("*/*.*")]
        names = (path.relative_to(root.parent if root.is_file() else root).as_posix() for path in paths)
        return {name: File(name, path.stat().st_size, path) for name, path in zip(names, paths, strict=True)}
    if not (match := _ADDRESS.fullmatch(address.rstrip("/"))):
        raise InputError(f"{address}: is no address on the Hub; write hf://OWNER/NAME, or hf://OWNER/NAME@REVISION")
    repo = match[1]
    inside = match[3]
    commit, rows = _repository_listing(address, repo, match[2] or release.REVISIONS.get(repo, "main"))
    chosen = [row for row in rows if not inside or f"{row[0]}/".startswith(f"{inside}/")]
    if not chosen:
        raise InputError(f"{address}: the repository has no such file; check its name")
    return {name: File(name, size, None, repo, commit, digest) for name, size, digest in chosen}


def fetch(files: Sequence[File], *, converted_into: Path | None = None) -> list[Path]:
    """Downloads the missing `files`, checks those with a hash on the Hub against it, and returns all their paths.

    It first checks that there is room for them, and for as much again in the folder that they are `converted_into`.
    """
    for file in files:
        published = release.HASHES.get(file.name) if file.repo == release.REPO else None
        if published and (file.sha256 or (file.path and sha256(file.path))) not in published:
            raise InputError(
                f"{file}: is not the file that its authors published; name their revision as "
                f"{SCHEME}{file.repo}@REVISION, or download this one and convert its folder"
            )
    missing = [file for file in files if file.path is None]
    size = sum(file.size for file in missing)
    needs = {converted_into: sum(file.size for file in files)} if converted_into else {}
    require_space(needs | ({Path(constants.HF_HUB_CACHE): size} if size else {}))
    if size:
        print(f"Downloading {len(missing)} file(s), {size / 1e9:.2f} GB, into {constants.HF_HUB_CACHE}", flush=True)
    paths = []
    for file in files:
        with fetch_errors(str(file)):
            paths.append(
                file.path
                or Path(
                    hf.HfApi().hf_hub_download(**_in_hub_terms(file.repo), filename=file.name, revision=file.commit)
                )
            )
    hashed = [(file, path) for file, path in zip(files, paths, strict=True) if file.sha256]
    for file, path in tqdm(hashed, "Checking hashes", unit="file", delay=2):
        if sha256(path) != file.sha256:
            raise InputError(f"{path.resolve()}: does not have the hash of {file}; delete it, and run again")
    return paths
