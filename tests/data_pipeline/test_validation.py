"""Recordings that are not what they should be give the right result, or a refusal that names the cause."""

import dataclasses
import json
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import trimesh

from data_pipeline import stamps
from data_pipeline.movement_fit import fit_movement
from tests.small import shipped_model, shipped_round
from wc_jax.cli.main import main
from wc_jax.data import layout
from wc_jax.data.dataset import TrainingSet
from wc_jax.data.recordings import Recordings
from wc_jax.data.ticks import read_ticks
from wc_jax.errors import InputError
from wc_jax.game import DOOM
from wc_jax.system.video import video_writer
from wc_jax.weights import bundle

SIZE = (30, 40)


@pytest.fixture
def game_round(tmp_path):
    """A copy of a training round, alone in its recordings."""
    ignored = shutil.ignore_patterns("match_id=[139]")
    return Recordings.open(shutil.copytree(shipped_round().root, tmp_path / "rounds", ignore=ignored)).find(None)


def rewrite(game_round, frames, fps, name="video.mp4"):
    """Replaces player 0's video by those of its `frames`, and returns the pictures that it had."""
    pictures = dataclasses.replace(game_round).video(0, SIZE, 401)
    path = game_round.file(0, "video.mp4")
    path.unlink()
    with video_writer(path.with_name(name.lower()), fps, SIZE, quality=0) as append:
        append(pictures[frames])
    path.with_name(name.lower()).rename(path.with_name(name))
    return pictures


@pytest.mark.parametrize("name", ["video.MP4", "video.mkv"])
def test_a_video_of_another_name_at_twice_the_rate_stays_in_step(game_round, name):
    pictures = rewrite(game_round, np.arange(802) // 2, 35, name)
    assert np.abs(game_round.video(0, SIZE, 401) - pictures.astype(float)).mean() < 2


def test_a_video_that_lacks_its_start_is_refused_with_both_lengths(game_round, tmp_path):
    rewrite(game_round, slice(16, None), 17.5)
    with pytest.raises(SystemExit, match=r"video\.mp4: lasts 22.00 s, and its tick table 22.91 s"):
        main(["rollout", "--data", str(game_round.root), "--out", str(tmp_path / "out")])


def changed_table(tmp_path, **columns):
    table = pq.read_table(shipped_round().file(0, "ticks.parquet")).drop_columns(["delta_yaw", "delta_pitch"])
    for name, change in columns.items():
        table = table.set_column(table.column_names.index(name), name, pa.array(change(table[name].to_numpy())))
    pq.write_table(table, tmp_path / "ticks.parquet")
    return tmp_path / "ticks.parquet"


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"yaw": np.radians}, "as if it were in radians"),
        ({"yaw": np.negative}, "x, y and yaw disagree"),
        ({"team_num": lambda team: team - 2}, r"team_num is 0, which is none of the game's teams \[2, 3\]"),
        ({"pitch": lambda pitch: pitch + 120}, "pitch is 120 in row 1"),
    ],
)
def test_every_reader_refuses_other_units_axes_and_teams(tmp_path, columns, message):
    with pytest.raises(InputError, match=message):
        read_ticks(changed_table(tmp_path, **columns), DOOM)


def test_pitch_may_run_to_360_and_buttons_may_be_categories(tmp_path):
    def categories(rows):
        return pa.array([" ".join(row) for row in rows]).dictionary_encode()

    ticks = read_ticks(changed_table(tmp_path, pitch=lambda pitch: pitch + 350, active=categories), DOOM)
    assert set(ticks.states.pitch) == {-10}
    np.testing.assert_array_equal(ticks.buttons(DOOM.buttons), shipped_round().ticks[0].buttons(DOOM.buttons))


@pytest.mark.parametrize("above", ["", "sep=;\n", "Player 1, first round\n\n"])
def test_a_table_may_have_a_title_and_buttons_with_hyphens(tmp_path, above):
    game = dataclasses.replace(DOOM, buttons=("w", "s", "move-left", "d"), walk_buttons=(), field_buttons=())
    (tmp_path / "ticks.csv").write_text(f"{above}tick;x;y;yaw;team_num;active\n0;1;2;3;2;w+move-left\n")
    assert read_ticks(tmp_path / "ticks.csv", game).buttons(game.buttons).tolist() == [[1, 0, 1, 0]]


def test_a_game_in_metres_is_read_as_one_in_the_usual_units(game_round):
    path = game_round.root / "game.json"
    game = json.loads(path.read_text()) | {"movement": None, "maps": [{"name": "arena"}], "crouch_height": 0}
    path.write_text(
        json.dumps(game | {key: game[key] / 50 for key in ("eye_height", "body_height", "body_width", "far")})
    )
    feet = game_round.ticks[0].states.position
    bounds = np.ptp(trimesh.load_mesh(mesh := layout.mesh_path(game_round.root, "arena")).vertices, axis=0)
    trimesh.load_mesh(mesh).apply_scale(1 / 50).export(mesh)
    for slot in range(4):
        table = pq.read_table(file := game_round.file(slot, "ticks.parquet")).to_pydict()
        pq.write_table(pa.table(table | {axis: np.divide(table[axis], 50) for axis in "xyz"}), file)
    scaled = Recordings.open(game_round.root).find(None)
    assert (scaled.game.body_width, scaled.game.far) == pytest.approx((32, 1024))
    np.testing.assert_allclose(scaled.ticks[0].states.position, feet, atol=1e-3)
    assert scaled.mesh.cast(np.array([[0.0, 0, 41]]), np.array([[1.0, 0, 0]]))[0] == pytest.approx(bounds[0] / 2)


def test_the_fitted_movement_rule_is_dooms():
    fit = fit_movement(DOOM, shipped_round().ticks.values())
    assert fit.rule.friction == pytest.approx(DOOM.movement.friction**2, abs=0.03)
    assert fit.rule.top_speed(17.5) == pytest.approx(DOOM.movement.top_speed(17.5), rel=0.1)
    assert fit.error < 0.3 * fit.standing_error


def test_a_mesh_in_metres_with_y_up_is_refused(game_round):
    path = layout.mesh_path(game_round.root, "arena")
    trimesh.load_mesh(path).apply_transform(np.diag([0.0254] * 3 + [1])[[1, 2, 0, 3]]).export(path)
    with pytest.raises(InputError, match=r"arena\.glb: no player stands on it; .* metres with y up"):
        _ = game_round.mesh


def test_preparing_again_makes_a_part_again_only_if_a_files_content_has_changed(game_round, tmp_path, monkeypatch):
    shutil.rmtree(game_round.root / "maps")  # Without a mesh it is quick.

    def prepared():
        main(["prepare", str(game_round.root), "--out", str(tmp_path / "set")])
        data = TrainingSet.open(tmp_path / "set")
        return data.hashes, data.split("train").clips[0].frames.latents

    hashes, latents = prepared()
    os.utime(game_round.file(1, "video.mp4"))
    assert prepared()[0] == hashes
    with monkeypatch.context() as patch:
        patch.delattr(stamps, "sha256")  # Nothing is hashed again.
        prepared()
    rewrite(game_round, slice(None, None, -1), 17.5)
    new_hashes, new_latents = prepared()
    assert new_hashes != hashes
    assert np.abs(new_latents - latents).mean() > 0.1


def test_a_round_that_a_model_was_trained_on_is_not_scored_under_another_number(game_round, training_set, tmp_path):
    trained_on = list(TrainingSet.open(training_set).manifest.trained_on)
    bundle.save(tmp_path / "model", dataclasses.replace(shipped_model().bundle, provenance={"trained_on": trained_on}))
    (game_round.root / "rounds" / "match_id=2").rename(game_round.root / "rounds" / "match_id=17")
    with pytest.raises(SystemExit, match="was trained on round 17-arena-r01"):
        main(["evaluate", f"--model={tmp_path}/model", f"--data={game_round.root}", f"--out={tmp_path}/out"])


def test_scores_of_other_files_with_the_same_names_are_not_compared(game_round, tmp_path):
    (game_round.root / "rounds" / "match_id=2").rename(game_round.root / "rounds" / "match_id=1")
    rounds = {"1-arena-r01": Recordings.open(shipped_round().root).content_hash(shipped_round().id)}
    (tmp_path / "metrics.json").write_text(json.dumps({"stretches": ["1-arena-r01:0+176"], "rounds": rounds}))
    with pytest.raises(SystemExit, match="scored other segments or other files"):
        main(["evaluate", f"--data={game_round.root}", "--stretches=1", f"--against={tmp_path}", f"--out={tmp_path}/o"])


def test_a_model_takes_the_settings_of_its_game_that_it_has_not_learnt_and_no_others():
    changed = dataclasses.replace(DOOM, movement=DOOM.movement.scaled(2), held_out=(2,))
    assert shipped_model().for_game(changed).game == changed
    with pytest.raises(InputError, match=r"eye_height is 41\.0, not 64"):
        shipped_model().for_game(dataclasses.replace(DOOM, eye_height=64.0))
