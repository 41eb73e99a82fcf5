import os

import jax
import pytest

from wc_jax.errors import InputError
from wc_jax.parallel import launchers

SLURM = "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES="
MPI = "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE="
BY_HAND = "JAX_NUM_PROCESSES=2 JAX_PROCESS_ID=1 JAX_COORDINATOR_ADDRESS="


@pytest.fixture
def connect(monkeypatch):
    """Connects under some variables, and returns the arguments of each call that would have joined a cluster."""

    def run(variables):
        calls = []
        monkeypatch.setattr(os, "environ", dict(text.split("=") for text in variables.split()))
        monkeypatch.setattr(jax.distributed, "initialize", lambda *x, **y: calls.append((*x, *y.values())))
        monkeypatch.setattr(launchers, "_share_gpus", lambda job: None)
        launchers.connect()
        return calls

    return run


@pytest.mark.parametrize("variables", [SLURM + "1", MPI + "2"])
def test_a_job_on_one_node_listens_on_loopback(connect, variables):
    ((address, processes, rank, _, bind),) = connect(variables)
    assert (address.partition(":")[0], processes, rank, bind) == ("127.0.0.1", 2, 1, address)


@pytest.mark.parametrize(
    ("variables", "address", "bind"),
    [
        (SLURM + "2", None, None),
        (MPI + "1 OMPI_MCA_orte_hnp_uri=x", None, None),
        (BY_HAND + "10.0.0.1:99", "10.0.0.1:99", "10.0.0.1:99"),
        (BY_HAND + "[::1]:99", "[::1]:99", "[::1]:99"),
        (BY_HAND + "node0:99", "node0:99", None),
        (BY_HAND + "node0:99 JAX_COORDINATOR_BIND_ADDRESS=10.0.0.2:99", "node0:99", "10.0.0.2:99"),
    ],
)
def test_the_coordinator_of_several_nodes_listens_where_they_can_reach_it(connect, variables, address, bind):
    ((given, _, _, _, bound),) = connect(variables)
    assert (given, bound) == (address, bind)


@pytest.mark.parametrize("variables", [MPI + "1", "JAX_NUM_PROCESSES=2"])
def test_a_job_without_a_coordinator_is_told_to_name_one(connect, variables):
    with pytest.raises(InputError, match="JAX_COORDINATOR_ADDRESS"):
        connect(variables)


@pytest.mark.parametrize("has_chips", [False, True])
def test_libtpu_without_chips_joins_no_cluster(connect, monkeypatch, has_chips):
    with monkeypatch.context() as machine:
        machine.setattr("importlib.util.find_spec", lambda name: name)
        machine.setattr("os.path.exists", lambda _: has_chips)
        calls = connect("")
    assert len(calls) == has_chips


def test_processes_share_out_the_gpus_that_they_see():
    def taken(seen):
        return [list(launchers.own_gpus(seen, rank)) for rank in range(len(seen))]

    first, second = ["a", "b"], ["c", "d"]
    assert taken([first, first, second, second]) == [[0], [1], [0], [1]]  # A task for each GPU.
    assert taken([first, second]) == [[0, 1], [0, 1]]  # A task for each node.
    assert taken([["a"], ["b"]]) == [[0], [0]]  # With --gpus-per-task=1.
    assert taken([[], []]) == [[], []]
    with pytest.raises(InputError, match="3 processes of a node cannot share its 2 GPUs"):
        taken([first] * 3)
