"""Lists and fetches published files, from a folder or the Hugging Face Hub.

A repository is pinned to the commit that it had when it was first used.
"""

import contextlib
import dataclasses
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants
from tqdm import tqdm

from wc_jax.errors import InputError
from wc_jax.files import cache_folder, read_json, sha256, write_json
from wc_jax.paths import local_path

SCHEME = "hf://"
RELEASE = "ZiyangYe/WorldCast"
WAN = "Wan-AI/Wan2.2-TI2V-5B"
WAN_DIFFUSERS = "Wan-AI/Wan2.2-TI2V-5B-Diffusers"

_ADDRESS = re.compile(r"hf://(\w[\w.-]*/\w[\w.-]*)(?:@([\w.-]+))?(?:/(.+))?")
_REVISIONS = {WAN: "921dbaf3f1674a56f47e83fb80a34bac8a8f203e"}  # The revision that the authors used.
PUBLISHED_HASHES = {
    (RELEASE, "worldcast_4step_bf16.safetensors"): (
        "7cfd85b59de04968814a5d560cf6258c91ede0d3a850bd759fe5cc91c5c35b31",
        "8737c86b94659ba08469778fc20a5e309d9b96b6e9b4bfb3cb816d538db21f17",  # The same file with earlier tensor names.
    ),
    (RELEASE, "state_model.safetensors"): ("86fbf7e11418c568c2a33c8163774b52d1392dde9619e0dc5d9b277251547b23",),
    (RELEASE, "depth_head.safetensors"): ("ab599fcd68115142cf3b946e147f3cb89465d0b389371cc3501e1eb3101f6e76",),
    (RELEASE, "depth_readout.safetensors"): ("6994480d726b7e958f519e835fa306b7045cfb19171ade4aebcb594a67ccd873",),
}


def is_address(name: str) -> bool:
    """Returns whether `name` is on the Hub, and not on this machine."""
    return name.startswith(SCHEME)


@contextlib.contextmanager
def fetch_errors(what: str) -> Iterator[None]:
    """Turns any error in this context into an `InputError` that says that `what` cannot be fetched."""
    try:
        yield
    except Exception as error:  # huggingface_hub passes on the errors of whichever HTTP client it uses.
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
        found = self.local or hf.try_to_load_from_cache(self.repo, self.name, revision=self.commit)
        return Path(found) if isinstance(found, str | Path) else None


def listing(address: str) -> dict[str, File]:
    """Returns the files of a folder or of `hf://OWNER/NAME[@REVISION]`, by name.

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
    revision = match[2] or _REVISIONS.get(match[1], "main")
    inside = match[3]
    pin = cache_folder() / "pins" / f"{repo}@{revision}.json"
    if not pin.exists():
        with fetch_errors(address):
            info = hf.HfApi().model_info(repo, revision=revision, files_metadata=True)
        write_json(pin, (info.sha, [(f.rfilename, f.size, f.lfs and f.lfs.sha256) for f in info.siblings or []]))
    commit, rows = read_json(pin, tuple[str, list[tuple[str, int, str | None]]])
    chosen = [row for row in rows if not inside or f"{row[0]}/".startswith(f"{inside}/")]
    if not chosen:
        raise InputError(f"{address}: the repository has no such file; check its name")
    return {name: File(name, size, None, repo, commit, digest) for name, size, digest in chosen}


def require_space(folder: Path, needed: int) -> None:
    """Raises an error unless the disk of `folder`, which need not exist yet, has `needed` bytes free."""
    existing = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise InputError(f"{folder}: has {free / 1e9:.1f} GB free and needs {needed / 1e9:.1f}; free some, or move it")


def fetch(files: Sequence[File]) -> list[Path]:
    """Downloads the missing `files`, checks those with a hash on the Hub against it, and returns all their paths."""
    for file in files:
        if file.sha256 not in PUBLISHED_HASHES.get((file.repo, file.name), (file.sha256,)):
            raise InputError(
                f"{file}: is not the file that its authors published; name their revision as "
                f"{SCHEME}{file.repo}@REVISION, or download this one and convert its folder"
            )
    missing = [file for file in files if file.path is None]
    if size := sum(file.size for file in missing):
        require_space(Path(constants.HF_HUB_CACHE), size)
        print(f"Downloading {len(missing)} file(s), {size / 1e9:.2f} GB, into {constants.HF_HUB_CACHE}", flush=True)
    paths = []
    for file in files:
        with fetch_errors(str(file)):
            paths.append(file.path or Path(hf.HfApi().hf_hub_download(file.repo, file.name, revision=file.commit)))
    hashed = [(file, path) for file, path in zip(files, paths, strict=True) if file.sha256]
    for file, path in tqdm(hashed, "Checking hashes", unit="file", delay=2):
        if sha256(path) != file.sha256:
            raise InputError(f"{path.resolve()}: does not have the hash of {file}; delete it, and run again")
    return paths
