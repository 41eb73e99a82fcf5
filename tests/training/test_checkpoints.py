import contextlib
import shutil

import chex
import jax
import numpy as np
import pytest

from wc_jax.errors import InputError
from wc_jax.training.runs.checkpoints import Checkpoints

DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "deleted": lambda path: path.unlink(),
}


def state(step):
    return {"w": np.random.default_rng(step).normal(size=(64, 64)).astype(np.float32), "count": np.array(step, "int32")}


def resume(run, *then_save):
    one = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    with contextlib.closing(Checkpoints(str(run), keep=())) as checkpoints:
        start, found = checkpoints.restore(state(0), jax.tree.map(lambda _: one, state(0)))
        for step in then_save:
            checkpoints.save(step, jax.device_put(state(step)), wait=True)
    return start, found


@pytest.mark.parametrize("damage", DAMAGE)
def test_no_damaged_file_stops_a_run_or_changes_its_state(tmp_path, capsys, damage):
    """Some files are not needed for reading, so their loss costs nothing."""
    resume(tmp_path / "whole", 1, 2)
    files = [path for path in (tmp_path / "whole/checkpoints/2").rglob("*") if path.is_file()]
    starts = set()
    for number, path in enumerate(files):
        run = shutil.copytree(tmp_path / "whole", tmp_path / str(number))
        DAMAGE[damage](run / path.relative_to(tmp_path / "whole"))
        start, found = resume(run)
        chex.assert_trees_all_equal(found, state(start))
        assert ("Checkpoint 2 is damaged" in capsys.readouterr().out) == (start == 1), path
        assert (run / "damaged" / "2-1").exists() == (start == 1)
        resume(run, start + 1)
        assert resume(run)[0] == start + 1
        starts.add(start)
    assert 1 in starts


def test_a_run_whose_every_checkpoint_is_damaged_is_refused_and_left_alone(tmp_path):
    resume(tmp_path, 1, 2)
    for path in tmp_path.glob("checkpoints/*/default/manifest.ocdbt"):
        DAMAGE["truncated"](path)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(InputError, match="no checkpoint can be read"):
        resume(tmp_path)
    assert sorted(tmp_path.rglob("*")) == before
