"""Saves and restores a run's Orbax checkpoints, and turns them into bundles.

No host ever holds more than one whole tensor.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax.traverse_util import unflatten_dict
from jaxtyping import PyTree

from wc_jax.arrays import Params
from wc_jax.errors import InputError
from wc_jax.parallel import hosts
from wc_jax.system.files import Record, atomic_folder, read_json, write_json
from wc_jax.system.paths import is_bucket, local_path
from wc_jax.training.parameters import adapters
from wc_jax.training.parameters.merging import merged
from wc_jax.training.parameters.warm_start import load_init
from wc_jax.training.runs import record
from wc_jax.weights import bundle, tensors
from wc_jax.weights.tensors import Lazy

FOLDER = "checkpoints"
TEMPLATE = "template"
DAMAGED = "damaged"
_ITEM = "default"  # Orbax's folder for the state, within a checkpoint's.
LATEST_KEPT = 2


def directory(workdir: str) -> epath.Path:
    """Returns the folder of a run's checkpoints. Orbax opens a bucket directly, so all hosts see the same files."""
    return epath.Path(workdir if is_bucket(workdir) else local_path(workdir).resolve()) / FOLDER


def finished_steps(workdir: str) -> list[int]:
    """Returns the steps of a run's checkpoints that were written to the end, in order."""
    folders = directory(workdir).iterdir() if directory(workdir).exists() else ()
    return sorted(int(x.name) for x in folders if x.name.isdecimal() and ocp.utils.is_checkpoint_finalized(x))


def _cause(error: BaseException) -> str:
    """Returns the root cause of `error` in a few words."""
    while error.__cause__:
        error = error.__cause__
    return " ".join(str(error).split(" [")[0].split())[:300] or type(error).__name__


def _remedy(cause: str) -> str:
    if any(words in cause.lower() for words in ("timed out", "timeout", "deadline", "barrier")):
        return "another host did not finish its part in time, so see its output and run again"
    if any(words in cause.lower() for words in ("no space", "too large", "quota")):
        return "free some space and run again"
    return "check that every host can write there, and run again"


class Checkpoints:
    """A run's checkpoints, which are saved in the background.

    The last two and those of the steps in `keep` are kept. An old one is deleted only once a newer one is complete.
    """

    def __init__(self, workdir: str, *, keep: Sequence[int]) -> None:
        self._workdir = workdir
        self._keep = keep
        self._manager: ocp.CheckpointManager | None = None

    def restore(self, shapes: PyTree, shardings: PyTree) -> tuple[int, PyTree]:
        """Returns the step and the state of the newest checkpoint that can be read, or 0 and None if there is none.

        Newer ones are moved aside, so that the run can save those steps again.
        """
        target = jax.tree.map(lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, shardings)
        start = 0
        state = None
        damaged = {}
        for step in reversed(hosts.broadcast_list(finished_steps(self._workdir))):
            cause = "another host cannot read its part"
            try:  # The handler has no barrier, at which the other hosts would wait for one that has failed.
                with contextlib.closing(ocp.StandardCheckpointHandler()) as handler:
                    folder = directory(self._workdir) / str(step) / _ITEM
                    state = handler.restore(folder, args=ocp.args.StandardRestore(target))
            except jax.errors.JaxRuntimeError:  # A device has failed, and the files may be sound.
                raise
            except Exception as error:  # Orbax also raises plain `Exception`s.
                cause = _cause(error)
            if hosts.on_all(state is not None):
                start = step
                break
            state = None
            damaged[step] = cause
        if damaged and not start:
            step, cause = next(iter(damaged.items()))
            raise InputError(
                f"{directory(self._workdir)}: no checkpoint can be read (step {step}: {cause}); restore their files, "
                "or remove this folder to train from the start"
            )
        for step, cause in damaged.items():
            aside = hosts.on_first(functools.partial(self._move_aside, step))
            hosts.say(f"Checkpoint {step} is damaged ({cause}), and was moved to {aside}.")
        if start:
            hosts.say(f"Going on from checkpoint {start}.")
        policies = ocp.checkpoint_managers
        kept = policies.AnyPreservationPolicy([policies.LatestN(LATEST_KEPT), policies.CustomSteps(self._keep)])
        options = ocp.CheckpointManagerOptions(preservation_policy=kept, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(directory(self._workdir), options=options)
        return start, state

    def _move_aside(self, step: int) -> Path:
        run = local_path(self._workdir)
        (run / DAMAGED).mkdir(exist_ok=True)
        earlier = len(list((run / DAMAGED).glob(f"{step}-*")))
        return (run / FOLDER / str(step)).rename(run / DAMAGED / f"{step}-{earlier + 1}")

    def save(self, step: int, state: PyTree, *, wait: bool) -> None:
        """Starts to save `state` as the checkpoint of `step`. With `wait`, it returns only once that is written."""
        assert self._manager, "restore comes first"
        try:
            self._manager.save(step, args=ocp.args.StandardSave(state), force=True)
            if wait:
                self._manager.wait_until_finished()
        except (OSError, ValueError, jax.errors.JaxRuntimeError) as error:  # It may come from the previous save.
            cause = _cause(error)
            raise InputError(f"{self._workdir}: a checkpoint could not be saved ({cause}); {_remedy(cause)}") from None

    def close(self) -> None:
        """Waits for any save that is under way, and releases Orbax's resources."""
        if self._manager:
            self._manager.close()


class _Damaged(Exception):
    """A checkpoint's files cannot be read."""


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax also raises plain `Exception`s.
        raise _Damaged(_cause(error)) from None


def stored_weights(run: str, step: int, *, live: bool) -> Params:
    """Returns the `Lazy` weights of a run's checkpoint. Reading one that is damaged raises `_Damaged`.

    The weights are the EMA, unless the run keeps none or `live` is set. In stage 4 they are the student's.
    """
    folder = directory(run) / str(step) / _ITEM
    reader = ocp.PyTreeCheckpointer()
    with _reading():
        state = reader.handler.metadata(folder).tree
    trained = state.get("student", state)
    part = "params" if live or not trained.get("ema") else "ema"
    tree = trained[part]
    path = [part] if trained is state else ["student", part]

    def read(name: str) -> PyTree:
        key = (*path, *name.split("/"))
        wanted = unflatten_dict({key: ocp.RestoreArgs(np.ndarray)})
        args = ocp.args.PyTreeRestore(unflatten_dict({key: 0}), wanted, partial_restore=True)
        with _reading():
            return jax.tree.leaves(reader.restore(folder, args=args))[0]

    leaves = {name: Lazy(x.shape, x.dtype, functools.partial(read, name)) for name, x in tensors.flat(tree).items()}
    return unflatten_dict(leaves, sep="/")


def _with_base(run: Path, trained: Params) -> Params:
    """Returns the whole model of a run that has `trained` only part of it. The rest is that of its `init`."""
    settings = record.read(run)
    if not (settings.get("frozen") or settings.get("lora", {}).get("rank")):
        return trained
    name = settings["init"]
    parent = load_init(name, settings["stage"], has_scene=settings["model"]["generator"]["ray_hidden"] > 0)
    if parent.digest != settings["inputs"]["init"]:
        raise InputError(f"{name}: has changed since {run} began from it; restore it, or name it in {record.FILE}")
    return merged(*adapters.separated(adapters.union(parent.params, trained)))


def _write_bundle(run: Path, draft: Path, params: Params, provenance: Record) -> None:
    """Writes the run's template into `draft`, with `params` as its weights."""
    if bundle.is_bundle(run / TEMPLATE):
        model = bundle.load(run / TEMPLATE, params=_with_base(run, params))
        bundle.write(draft, dataclasses.replace(model, provenance=model.provenance | provenance))
        return
    (manifest,) = (run / TEMPLATE).glob("*.json")  # A state bundle's.
    description = read_json(manifest, dict)
    description["provenance"] |= provenance
    write_json(draft / manifest.name, description)
    for path in (run / TEMPLATE).glob("*.safetensors"):
        tensors.write(draft / path.name, tensors.read(path) or tensors.flat(params))


def to_bundle(workdir: str, out: Path, *, step: int | None, live: bool) -> None:
    """Writes the `stored_weights` of a run's checkpoint as a bundle. Without a `step`, that is the last sound one."""
    steps = finished_steps(workdir)
    if not steps or (step and step not in steps):
        raise InputError(f"{workdir}: has no checkpoint {step or 'yet'}; its steps are {steps}; keep_steps keeps more")
    for chosen in [step] if step else reversed(steps):
        try:
            with atomic_folder(out) as draft:
                params = stored_weights(workdir, chosen, live=live)
                return _write_bundle(local_path(workdir), draft, params, {"steps": chosen, "live": live})
        except _Damaged as cause:
            print(f"Checkpoint {chosen} is damaged ({cause}).")
    raise InputError(f"{workdir}: that leaves no checkpoint to convert; restore its files, or name another --step")
