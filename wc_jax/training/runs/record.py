"""A run's `config.json`, which has its settings and the hashes of its inputs. A run goes on from that file."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from flax.traverse_util import flatten_dict, unflatten_dict

from wc_jax import formats
from wc_jax.errors import InputError
from wc_jax.parallel import hosts
from wc_jax.system.files import Record, differences, lock_workdir, parse, read_json, write_json
from wc_jax.system.paths import local_path
from wc_jax.training.config import INPUTS, MAY_CHANGE, SYNTHETIC, RunConfig
from wc_jax.training.inheritance import Request

FILE = "config.json"


def _is_folder(name: str) -> bool:
    """Returns whether an input's `name` is a path, and not an address such as `hf://...` or `shipped:stage3`."""
    return name not in ("", SYNTHETIC) and ":" not in name.partition("/")[0]


def read(folder: Path) -> Record:
    """Returns a run's record. A relative path in it is looked for from here, and from each folder above the run."""
    record = formats.read_record(folder / FILE, "run")
    for key in INPUTS:
        if _is_folder(name := record.get(key, "")):
            places = (start / local_path(name) for start in (Path(), *folder.resolve().parents))
            record[key] = next((str(place) for place in places if place.exists()), name)
    return record


def _settings(record: Record, like: RunConfig, folder: Path) -> Record:
    """Returns a record's settings. A missing one gets its default, which is how that run was trained."""
    settings = {key: value for key, value in record.items() if key != "inputs"}
    return dataclasses.asdict(parse(settings, type(like), folder / FILE))


def resumed(request: Request, workdir: str) -> Request:
    """Returns the settings of the run in `workdir` if it began from the same config file, which may have changed since.

    The keys that were typed, and those that affect no result, stay as the `request` has them.
    """
    config, typed, open_keys = request
    folder = local_path(workdir)
    if not (folder / FILE).is_file():
        return request
    record = read(folder)
    if record.get("stage") != config.stage or record.get("recipe") not in (None, "", config.recipe):
        return request
    given = flatten_dict(dataclasses.asdict(config), sep=".")
    free = tuple(f"{key}." for key in (*typed, *MAY_CHANGE) if key in typed or key not in INPUTS)
    own = flatten_dict(_settings(record, config, folder), sep=".")
    own |= {key: value for key, value in given.items() if f"{key}.".startswith(free)}
    inherited = (f"model.{key}" for key in open_keys)
    if changes := differences(own, given, (*MAY_CHANGE, *inherited)):
        hosts.say(f"The run keeps the settings in {folder / FILE}: {changes}.")
    return Request(parse(unflatten_dict(own, sep="."), type(config), "config"), typed)


@contextlib.contextmanager
def lock(folder: Path, config: RunConfig, inputs: dict[str, str]) -> Iterator[None]:
    """Locks `folder` for this run, and records its settings. The `keep_steps` of earlier starts remain in force."""
    names = {key: getattr(config, key) for key in INPUTS if hasattr(config, key)}
    paths = {key: str(local_path(name).resolve()) for key, name in names.items() if _is_folder(name)}
    job = formats.numbered(config) | paths | {"inputs": inputs}

    def comparable(path: Path) -> Record:
        """Returns the record as this release would have written it. An earlier one kept fewer hashes."""
        record = formats.read_record(path, "run")
        if record.get("stage") != config.stage:
            return record
        return _settings(record, config, folder) | {"inputs": inputs | record.get("inputs", {})}

    with lock_workdir(folder, FILE, job, free=MAY_CHANGE, read=comparable):
        kept = read_json(folder / FILE, dict)["keep_steps"]
        write_json(folder / FILE, job | {"keep_steps": sorted({*kept, *config.keep_steps})})
        yield


def require_keep_steps(config: RunConfig, typed: Sequence[str]) -> None:
    """Refuses typed `keep_steps` that the run never reaches. A preset's own may lie past a shortened run."""
    if "keep_steps" in typed and (late := [step for step in config.keep_steps if not 0 < step <= config.steps]):
        raise InputError(f"config.keep_steps: the run has no step {late[0]}; choose from 1 to {config.steps}")
