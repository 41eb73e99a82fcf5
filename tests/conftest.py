import os
import runpy
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault("NO_GCE_CHECK", "true")
os.environ["HF_HUB_OFFLINE"] = "1"  # Only the stand-in of tests/hub.py lifts this.
if os.environ["JAX_PLATFORMS"] == "cpu":  # Tests mostly compile. With these that takes less than half the time.
    quick = "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"
    os.environ.setdefault(
        "XLA_FLAGS", quick + " --xla_cpu_use_fusion_emitters=false" * version("jax").startswith("0.10.")
    )

import jax
import pytest
from absl import flags

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")
flags.FLAGS.mark_as_parsed()

EXPERIMENTS = Path(__file__).parents[1] / "experiments"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps compiled programs out of the user's own cache, in subprocesses too. The workers share it."""
    base = tmp_path_factory.getbasetemp()
    os.environ["XDG_CACHE_HOME"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")


@pytest.fixture(scope="module", autouse=True)
def quick_compilation(request):
    """These tests run small models, for a shorter time than optimising them would take."""
    folder = request.path.parent.name
    name = request.path.stem
    small = folder in ("parity", "world") or name in (
        "test_scene",
        "test_mesh_driver",
        "test_extensions",
        "test_generator",
        "test_attention",
        "test_peers",
        "test_lockstep",
        "test_baselines",
    )
    jax.config.update("jax_disable_most_optimizations", small and name != "test_autoencoders")
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(scope="session")
def training_set(tmp_path_factory, private_cache):
    """The shipped rounds, prepared."""
    from wc_jax.cli.main import main

    out = tmp_path_factory.mktemp("training_set")
    main(["prepare", "shipped:rounds", "--out", str(out)])
    return out


@pytest.fixture(scope="session")
def opencs2(tmp_path_factory, private_cache):
    """A folder with the synthetic match's `recordings`, a small VAE, and their training `set`."""
    from tests import counter_strike as cs
    from wc_jax.cli.main import main

    root = tmp_path_factory.mktemp("opencs2")
    cs.write_match(root / "recordings")
    cs.write_vae(root / "vae.safetensors", cs.FRAME)
    main(cs.prepare(root, root / "recordings", root / "set"))
    return root


@pytest.fixture
def version_1(tmp_path):
    """A folder with what the release of format 1 wrote. tests/formats/README.md lists it."""
    with tarfile.open(Path(__file__).parent / "formats" / "version1.tar.xz") as archive:
        archive.extractall(tmp_path / "version_1", filter="data")
    return tmp_path / "version_1"


@pytest.fixture
def turns_of_version_1(monkeypatch):
    """That release pushed a player along a frame's last yaw in both of the engine's steps."""
    monkeypatch.setattr("wc_jax.world.extrapolation.TURN_UNIT", 0)


@pytest.fixture
def train(monkeypatch):
    """Runs a stage's script in this process."""

    def run(stage, workdir, preset="doom", **settings):
        (script,) = EXPERIMENTS.glob("train_state_model.py" if stage == "state" else f"stage{str(stage)[0]}_*.py")
        name = "state_model" if stage == "state" else f"stage{stage}"
        overrides = [f"--config.{key}={value}" for key, value in settings.items()]
        config = f"--config={EXPERIMENTS}/configs/{name}.py:{preset}"
        monkeypatch.setattr(sys, "argv", [str(script), config, f"--workdir={workdir}", *overrides])
        monkeypatch.syspath_prepend(EXPERIMENTS)
        runpy.run_path(str(script), run_name="__main__")

    return run
