from pathlib import Path

import chex
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.small import shipped_round, states_of
from wc_jax.data import controls
from wc_jax.data.ticks import Ticks, read_ticks
from wc_jax.errors import InputError
from wc_jax.game import COUNTER_STRIKE, DOOM


@pytest.fixture
def table():
    return pq.read_table(shipped_round().file(0, "ticks.parquet")).slice(0, 20)


def with_column(table, name, values):
    return table.drop_columns(name).append_column(name, pa.array(values))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t.drop_columns("yaw"), "has no column yaw"),
        (lambda t: t.slice(0, 0), "has 0 rows"),
        (lambda t: t.take([0, 2, 1]), "tick does not increase by a whole number in row 3"),
        (lambda t: with_column(t, "t", np.arange(20) / 64), "t does not run from 0 at 17.5"),
        (lambda t: with_column(t, "x", [0.0] * 19 + [np.nan]), "x is empty or not finite in row 20"),
        (lambda t: with_column(t, "is_alive", [True, None] * 10), "is_alive is empty or not finite in row 2"),
        (lambda t: with_column(t, "team_num", [7] * 20), "team_num is 7"),
        (lambda t: with_column(t, "z", ["high"] * 20), "z cannot be read"),
        (lambda t: with_column(t, "active", [["fly"]] * 20), "unknown button 'fly'"),
    ],
)
def test_a_bad_table_is_refused_by_file_and_cause(table, tmp_path, spoil, message):
    pq.write_table(spoil(table), tmp_path / "ticks.parquet")
    with pytest.raises(InputError, match=f"ticks.parquet: .*{message}"):
        controls.player_frames(read_ticks(tmp_path / "ticks.parquet", DOOM), DOOM, 0, 5)


def test_column_order_types_and_row_groups_do_not_matter(table, tmp_path):
    other = with_column(table, "x", table["x"].to_numpy().astype(float))
    other = with_column(with_column(other, "input_weapon", ["None "] * 20), "is_alive", [1] * 20)
    other = with_column(other, "active", [row or None for row in table["active"].to_pylist()])
    frames = []
    for name, version in (("clean", table), ("other", other)):
        pq.write_table(version, tmp_path / name, row_group_size=7 if name == "other" else None)
        frames.append(controls.player_frames(read_ticks(tmp_path / name, DOOM), DOOM, 0, 17))
    chex.assert_trees_all_equal(*frames)


@pytest.mark.parametrize("seed", range(10))
def test_every_tick_is_owned_by_exactly_one_frame(seed):
    rng = np.random.default_rng(seed)
    offsets = np.cumsum([0, *rng.choice([1, 2], 200, p=[0.8, 0.2])])
    turns = rng.normal(size=(201, 2)).astype(np.float32)
    start = int(rng.integers(20))
    ticks = Ticks(Path(), 0, 2, offsets, states_of(np.zeros((201, 6))), turns, np.zeros(201, int), None, {})
    frames = controls.player_frames(ticks, COUNTER_STRIKE, start, 33)
    owned = (2 * start - 4 < offsets) & (offsets <= 2 * start + 4 * 32)
    np.testing.assert_allclose(5 * frames.ticks.turn[frames.ticks.valid], turns[owned], rtol=1e-5)
