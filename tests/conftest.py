import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault("NO_GCE_CHECK", "true")

import jax
import pytest
from absl import flags

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")
flags.FLAGS.mark_as_parsed()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps compiled programs out of the user's own cache, in subprocesses too."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def training_set(tmp_path_factory, private_cache):
    """The shipped rounds, prepared."""
    from wc_jax.cli.main import main

    out = tmp_path_factory.mktemp("training_set")
    main(["prepare", "shipped:rounds", "--out", str(out)])
    return out
