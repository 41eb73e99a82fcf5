"""Joins the processes that Slurm, Open MPI, a TPU slice or the user's own script has started into one job."""

import contextlib
import importlib.util
import ipaddress
import os
import shutil
import subprocess
import zlib
from typing import NamedTuple

import jax
from jax._src.distributed import global_state
from jax.experimental.compilation_cache import compilation_cache

from wc_jax.errors import InputError

_ADDRESS = "JAX_COORDINATOR_ADDRESS"
_PORTS = range(61440, 65536)  # Linux hands out none of these by itself.
_WAIT_MS = 300_000


class _Job(NamedTuple):
    processes: int
    rank: int
    address: str | None  # The coordinator's. With None, JAX works it out.


def _uses_tpus() -> bool:
    """Returns whether JAX will open TPUs. libtpu alone does not say so, because it also serves rehearsals."""
    has_chips = any(os.path.exists(path) for path in ("/dev/accel0", "/dev/vfio/0"))
    may_use_them = "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu")
    return has_chips and may_use_them and importlib.util.find_spec("libtpu") is not None


def _job() -> _Job | None:
    """Returns this process's place in a job of several, as its launcher has described it in the environment."""
    given = os.environ
    if "JAX_NUM_PROCESSES" in given:
        try:
            return _Job(int(given["JAX_NUM_PROCESSES"]), int(given["JAX_PROCESS_ID"]), given[_ADDRESS])
        except (KeyError, ValueError):
            raise InputError(
                f"JAX_NUM_PROCESSES: needs a number, JAX_PROCESS_ID and {_ADDRESS}; set all three"
            ) from None
    if (processes := int(given.get("OMPI_COMM_WORLD_SIZE", 1))) > 1:  # `mpirun` may itself run under Slurm.
        index = int(given["OMPI_COMM_WORLD_RANK"])
        is_one_node = int(given["OMPI_COMM_WORLD_LOCAL_SIZE"]) == processes
        name = given.get("PMIX_NAMESPACE", "")
        if not (is_one_node or _ADDRESS in given or "OMPI_MCA_orte_hnp_uri" in given):
            raise InputError(f"{_ADDRESS}: this Open MPI does not name rank 0's host; add `-x {_ADDRESS}=HOST:PORT`")
    elif (processes := int(given.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        index = int(given["SLURM_PROCID"])
        is_one_node = int(given["SLURM_STEP_NUM_NODES"]) == 1
        name = f"{given['SLURM_JOB_ID']}.{given['SLURM_STEP_ID']}"
    else:
        return None
    on_loopback = f"127.0.0.1:{_PORTS[zlib.crc32(name.encode()) % len(_PORTS)]}"
    return _Job(processes, index, given.get(_ADDRESS) or (on_loopback if is_one_node else None))


def _bind_address(address: str | None) -> str | None:
    """Returns where the coordinator listens, or None for every interface.

    A host's name cannot be bound: Debian maps it to loopback, and a Kubernetes service's address is on no interface.
    """
    if chosen := os.environ.get("JAX_COORDINATOR_BIND_ADDRESS"):
        return chosen
    host = (address or "").rpartition(":")[0].strip("[]")
    with contextlib.suppress(ValueError):
        return address if host == "localhost" or ipaddress.ip_address(host) else None
    return None


def _visible_gpus() -> list[str]:
    """Returns a name for each GPU that this process can see. It is the same in every process that sees that GPU."""
    if not shutil.which("nvidia-smi") or os.environ.get("JAX_PLATFORMS") == "cpu":
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    present = [line for line in listing.splitlines() if line.startswith("GPU")]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return present if chosen is None else [f"{name} of {present}" for name in chosen.split(",") if name]


def own_gpus(seen: list[list[str]], index: int) -> range:
    """Returns which of its visible GPUs process `index` takes. Those that have `seen` the same ones share them out."""
    sharers = [number for number, gpus in enumerate(seen) if gpus == seen[index]]
    each, left = divmod(len(seen[index]), len(sharers))
    if left:
        raise InputError(
            f"{len(sharers)} processes of a node cannot share its {len(seen[index])} GPUs evenly; "
            "start one for each GPU, or one for each node"
        )
    return range(each * sharers.index(index), each * (sharers.index(index) + 1))


def _share_gpus(job: _Job) -> None:
    """Tells JAX which GPUs to open. By itself it takes one under a launcher, and else all, whoever else is there."""
    store = global_state.client
    assert store is not None
    store.key_value_set(f"wc_jax/gpus/{job.rank}", "\n".join(_visible_gpus()))
    seen = [store.blocking_key_value_get(f"wc_jax/gpus/{n}", _WAIT_MS).splitlines() for n in range(job.processes)]
    if "JAX_LOCAL_DEVICE_IDS" not in os.environ and (own := own_gpus(seen, job.rank)):
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))


def connect() -> None:
    """Joins the job's other processes, if there are any. Call it first of all."""
    if jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", False)  # It swallows SIGTERM, so only a training loop has it.
    if job := _job():
        detection = "deactivate" if job.address else None
        bind = _bind_address(job.address)
        jax.distributed.initialize(
            job.address, job.processes, job.rank, cluster_detection_method=detection, coordinator_bind_address=bind
        )
        _share_gpus(job)
    elif _uses_tpus():
        jax.distributed.initialize()
    # Opening the devices waits for every host. Later, one might hold a lock for which the others wait.
    jax.devices()
    share_compilation_cache(None)


def share_compilation_cache(folder: str | None) -> None:
    """Has a job of several processes keep its compiled programs in a `folder` that all of them see, or keep none.

    If only some found a program in their cache, the others would wait for their share of its autotuning.
    """
    if jax.process_count() > 1 and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", folder)
        compilation_cache.reset_cache()


def catch_sigterm() -> None:
    """Starts JAX's own handler of SIGTERM, which `multihost_utils.reached_preemption_sync_point` needs."""
    if global_state.preemption_sync_manager is None:
        jax.config.update("jax_enable_preemption_service", True)
        global_state.initialize_preemption_sync_manager()
