"""A run's Orbax checkpoints, and bundles made of its weights. No host ever holds more than one whole tensor."""

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax.traverse_util import unflatten_dict

from wc_jax.errors import InputError
from wc_jax.files import read_json, staged_folder, write_json
from wc_jax.models.layers import Params
from wc_jax.parallel import hosts
from wc_jax.weights import tensors
from wc_jax.weights.tensors import Lazy

FOLDER, TEMPLATE = "checkpoints", "template"
_LATEST_KEPT = 2


def manager(run: Path, keep: tuple[int, ...]) -> ocp.CheckpointManager:
    """Saves in the background. It deletes an old checkpoint only once a newer one is whole."""
    policies = ocp.checkpoint_managers
    kept = policies.AnyPreservationPolicy([policies.LatestN(_LATEST_KEPT), policies.CustomSteps(keep)])
    options = ocp.CheckpointManagerOptions(preservation_policy=kept, cleanup_tmp_directories=True)
    return ocp.CheckpointManager((run / FOLDER).resolve(), options=options)


def gathered(params: Params) -> Params:
    """Sharded weights as `Lazy` tensors. Every host must ask for them in the same order."""
    return jax.tree.map(lambda x: Lazy(x.shape, x.dtype, functools.partial(hosts.gather, x)), params)


def stored_weights(run: Path, step: int | None, live: bool) -> tuple[int, Params]:
    """A checkpoint's number and its `Lazy` weights: the EMA, unless there is none or the `live` ones are wanted."""
    steps = sorted(int(path.name) for path in (run / FOLDER).glob("*") if path.name.isdecimal())
    if not steps or (step and step not in steps):
        raise InputError(f"{run}: has no checkpoint {step or 'yet'}; its steps are {steps}, and keep_steps keeps more")
    step = step or steps[-1]
    folder, reader = (run / FOLDER / str(step) / "default").resolve(), ocp.PyTreeCheckpointer()
    state = reader.metadata(folder).item_metadata.tree
    learner = state.get("student", state)
    part = "params" if live or not learner.get("ema") else "ema"
    tree, path = learner[part], ["student"] * (learner is not state) + [part]

    def read(name: str) -> Any:
        key = (*path, *name.split("/"))
        wanted = unflatten_dict({key: ocp.RestoreArgs(np.ndarray)})
        args = ocp.args.PyTreeRestore(unflatten_dict({key: 0}), wanted, partial_restore=True)
        return jax.tree.leaves(reader.restore(folder, args=args))[0]

    leaves = {name: Lazy(x.shape, x.dtype, functools.partial(read, name)) for name, x in tensors.flat(tree).items()}
    return step, unflatten_dict(leaves, sep="/")


def to_bundle(run: Path, out: Path, step: int | None, live: bool) -> None:
    step, params = stored_weights(run, step, live)
    (manifest,) = (run / TEMPLATE).glob("*.json")
    description = read_json(manifest, dict)
    description["provenance"] |= {"steps": step, "live": live}
    with staged_folder(out) as draft:
        write_json(draft / manifest.name, description)
        for path in (run / TEMPLATE).glob("*.safetensors"):
            tensors.write(draft / path.name, tensors.read(path) or tensors.flat(params))
