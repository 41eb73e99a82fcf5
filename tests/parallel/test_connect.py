import jax
import pytest

from wc_jax.parallel import hosts


@pytest.fixture
def calls(monkeypatch):
    made = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: made.append("initialize"))
    monkeypatch.setattr(jax, "devices", lambda: made.append("devices"))
    return made


def test_hosts_open_their_devices_together_before_any_can_take_a_lock(calls, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    hosts.connect()
    assert calls == ["initialize", "devices"]


@pytest.mark.parametrize("has_chips", [False, True])
def test_libtpu_without_chips_joins_no_cluster(calls, monkeypatch, has_chips):
    monkeypatch.delenv("JAX_PLATFORMS")
    with monkeypatch.context() as machine:
        machine.setattr("importlib.util.find_spec", lambda name: name)
        machine.setattr("os.path.exists", lambda _: has_chips)
        hosts.connect()
    assert ("initialize" in calls) == has_chips
