import os
import runpy
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault("NO_GCE_CHECK", "true")
os.environ["HF_HUB_OFFLINE"] = "1"  # Only the stand-in of tests/hub.py lifts this.
QUICK = "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"
if version("jax").startswith("0.10."):  # These options are internal to XLA and LLVM, which may rename them.
    QUICK += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    QUICK += " --xla_backend_extra_options=xla_cpu_disable_loop_unrolling=true,xla_cpu_disable_slp_vectorizer=true"
    QUICK += ",-fast-isel=true,-enable-misched=false,-enable-post-misched=false,-disable-lsr=true"
if os.environ["JAX_PLATFORMS"] == "cpu":  # Tests mostly compile. With these that takes a third of the time.
    os.environ.setdefault("XLA_FLAGS", QUICK)

import filelock
import jax
import pytest
from absl import flags

from wc_jax.cli.main import main
from wc_jax.cli.process import start_quickly

jax.config.update("jax_num_cpu_devices", 4)
flags.FLAGS.mark_as_parsed()

EXPERIMENTS = Path(__file__).parents[1] / "experiments"
RUN_FOR_LONG = """
    api/ cli/test_evaluate cli/test_rollout client/test_closed_loop data_pipeline/ evaluation/ play/
    test_docs models/test_autoencoder parity/test_autoencoders training/test_adapters training/test_verdict
"""


def pytest_configure(config):
    """Gives all workers, and the processes that they start, one cache of compiled programs that is not the user's."""
    if not hasattr(config, "workerinput"):
        scratch = tempfile.TemporaryDirectory(prefix="wc_jax_tests-")
        config.add_cleanup(scratch.cleanup)
        os.environ["XDG_CACHE_HOME"] = os.environ["WC_JAX_TESTS"] = scratch.name
    start_quickly()


def pytest_collection_modifyitems(items):
    """Starts the longest tests first, so that no worker ends long after the others."""
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def optimise(wanted):
    """Turns XLA's optimisation on or off, and returns whether it was on. The two round differently."""
    was_on = not jax.config.read("jax_disable_most_optimizations")
    if was_on != wanted:
        jax.config.update("jax_disable_most_optimizations", not wanted)
        jax.clear_caches()  # Those in memory do not tell the two apart.
    return was_on


@pytest.fixture(scope="module", autouse=True)
def quick_compilation(request):
    """Most tests run their programs for a shorter time than optimising them would take."""
    optimise(any(f"tests/{name}" in request.path.as_posix() for name in RUN_FOR_LONG.split()))


def made_once(name, make):
    """Returns a folder that `make` has filled, in whichever worker first asked for it."""
    folder = Path(os.environ["WC_JAX_TESTS"]) / name
    with filelock.FileLock(f"{folder}.lock"):
        if not (done := Path(f"{folder}.done")).exists():
            before = optimise(True)
            make(folder)
            optimise(before)
            done.touch()
    return folder


@pytest.fixture(scope="session")
def training_set():
    """The shipped rounds, prepared."""
    return made_once("training_set", lambda out: main(["prepare", "shipped:rounds", "--out", str(out)]))


@pytest.fixture(scope="session")
def opencs2():
    """A folder with the synthetic match's `recordings`, a small VAE, and their training `set`."""
    from tests import counter_strike as cs

    def make(root):
        cs.write_match(root / "recordings")
        cs.write_vae(root / "vae.safetensors", cs.FRAME)
        main(cs.prepare(root, root / "recordings", root / "set"))

    return made_once("opencs2", make)


@pytest.fixture
def version_1(tmp_path):
    """A folder with what the release of format 1 wrote. tests/formats/README.md lists it."""
    with tarfile.open(Path(__file__).parent / "formats" / "version1.tar.xz") as archive:
        archive.extractall(tmp_path / "version_1", filter="data")
    return tmp_path / "version_1"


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
