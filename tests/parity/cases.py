"""Golden cases: seeded inputs with the outputs of the authors' PyTorch release. See golden/README.md."""

import json
import os
import zlib
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from wc_jax.world.players import PlayerState, TickInput
from wc_jax.world.table import from_video_frames

GOLDEN = Path(os.environ.get("WC_GOLDEN_DIR") or Path(__file__).with_name("golden"))


class Case:
    def __init__(self, path):
        self.path = path
        self.meta = json.loads(path.read_text())
        self.config = SimpleNamespace(**self.meta["config"])

    def __contains__(self, name):
        return name in self.names()

    def names(self):
        with np.load(self.path.with_suffix(".npz")) as stored:
            return [*self.meta["drawn"], *stored]

    def __getitem__(self, name):
        if drawn := self.meta["drawn"].get(name):
            rng = np.random.RandomState((zlib.crc32(name.encode()) + self.meta["seed"]) % 2**32)
            return (drawn["mean"] + drawn["std"] * rng.standard_normal(drawn["shape"])).astype(np.float32)
        with np.load(self.path.with_suffix(".npz")) as stored:
            return stored[name]

    def get(self, name, default=None):
        return self[name] if name in self else default  # noqa: SIM401

    def weights(self):
        return {name: self[name] for name in self.meta["drawn"] if not name.startswith("in_")}

    def latents(self, name):
        """An array [..., C, H, W] with its channels last."""
        return np.moveaxis(self[name], -3, -1)

    def check(self, name, got, rows=...):
        got = np.asarray(got)
        want = self[name][rows]
        assert got.shape == want.shape, name
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, **self.meta["tolerance"], err_msg=name)
        else:
            np.testing.assert_array_equal(got, want, err_msg=name)

    def check_latents(self, name, got):
        self.check(name, np.moveaxis(np.asarray(got), -1, -3))


def arrays(imported):
    return jax.tree.map(np.asarray, imported)


def cases(*kinds, **config):
    """Runs a test on each case of these kinds and settings, under the case's name."""
    found = [case for case in map(Case, sorted(GOLDEN.glob("*.json"))) if case.meta["kind"] in kinds]
    found = [case for case in found if config.items() <= case.meta["config"].items()]
    assert found, f"{GOLDEN} has no case of kind {kinds}"
    return pytest.mark.parametrize("case", found, ids=[case.path.stem for case in found])


def tick_input(substeps, valid):
    """From the release's rows of buttons and turns, which it leaves in ticks that are not valid."""
    valid = valid > 0.5
    rows = np.where(valid[..., None], substeps, 0).astype(np.float32)
    return TickInput(rows[..., :-2], rows[..., -2:], valid)


def player_table(states, substeps, valid, weapons):
    """From the release's rows for each video frame and player."""
    return from_video_frames(
        PlayerState.from_columns(states.astype(np.float32)), tick_input(substeps, valid), weapons, 4
    )
