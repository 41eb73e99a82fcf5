import dataclasses
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from tests import own_game
from tests.small import CLOCK, shipped_round
from wc_jax.cli.main import main
from wc_jax.data import dataset, raycast
from wc_jax.data.dataset import TrainingSet
from wc_jax.data.recordings import Recordings
from wc_jax.data.ticks import read_ticks
from wc_jax.errors import InputError
from wc_jax.game import DOOM
from wc_jax.weights import bundle


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The shipped held-out round, and its copy for training."""
    out = tmp_path_factory.mktemp("own") / "game"
    recordings = Recordings.open(bundle.locate(bundle.ROUNDS))
    own_game.export(dataclasses.replace(recordings, roots={shipped_round().id: recordings.root}), out, (48, 64))
    shutil.copytree(out / "rounds" / "match_id=1", out / "rounds" / "match_id=2")
    return out


def test_an_export_gives_the_states_and_controls_of_the_original(exported):
    own, original = (
        game_round.segment(0, 41, CLOCK).players[1]
        for game_round in (Recordings.open(exported).find(None), shipped_round())
    )
    np.testing.assert_allclose(own.states.position, original.states.position, atol=1e-3)
    np.testing.assert_array_equal(own.buttons, original.buttons)
    np.testing.assert_allclose(own.turns[1:], original.turns[1:], atol=0.026)  # One level, at a tie.


def test_the_frustum_finds_the_visible_players_and_recorded_depth_removes_hidden_ones(exported, tmp_path):
    original = shipped_round()
    root = shutil.copytree(exported, tmp_path / "game")
    segment = original.segment(0, 97, CLOCK)

    def labels():
        game_round = Recordings.open(root).find(None)
        return np.stack([game_round.visible(slot, game_round.segment(0, 97, CLOCK)) for slot in range(4)])

    truth = np.stack([original.screen_share(slot, segment) for slot in range(4)])
    by_frustum = labels()
    for slot in range(4):
        depth = raycast.map_depth(DOOM, original.mesh, segment.states[:, slot].camera(DOOM), (24, 32))
        np.savez(original.id.file(root, slot, "depth.npz"), depth=depth.repeat(2, 0))
    by_depth = labels()
    assert min(by_frustum[truth > 0.01].mean(), by_depth[truth > 0.01].mean()) > 0.9
    assert by_depth[truth == 0].sum() < by_frustum[truth == 0].sum()


def test_preparing_without_a_mesh_says_what_is_left_out(exported, tmp_path, capsys):
    main(["prepare", str(exported), "--autoencoder", bundle.DEFAULT, "--out", str(tmp_path)])
    assert "no memory blocks" in capsys.readouterr().out
    data = TrainingSet.open(tmp_path)
    split = data.split(dataset.TRAIN)
    assert (data.manifest.depth, split.index.has_memory.any(), split.clips[0].depth) == (False, False, None)
    assert np.median(split.index.pairs) > 20


def test_check_passes_a_good_export_and_draws_boxes_on_its_players(exported, tmp_path):
    main(["check", str(exported), "--out", str(tmp_path)])
    picture = np.asarray(Image.open(tmp_path / "1-arena-r01.png"))
    assert (picture == (255, 255, 0)).all(-1).sum() > 2000


def test_check_reports_every_problem_by_file_and_column(exported, tmp_path, capsys):
    root = shutil.copytree(exported, tmp_path / "game")
    round_id = shipped_round().id
    paths = [round_id.file(root, slot, "ticks.parquet") for slot in range(4)]
    rows = [[line.split(",") for line in path.read_text().splitlines()] for path in paths]
    rows[0][0][3] = "heading"
    rows[0][7][1] = "left"
    rows[0][9][2] = ""
    rows[1][5][5] = "Q"
    for row in rows[2][1:]:
        row[3] = str(-float(row[3]))
    for path, table in zip(paths, rows, strict=True):
        path.write_text("\n".join(map(",".join, table)))
    game = json.loads((root / "game.json").read_text())
    (root / "game.json").write_text(json.dumps(game | {"tick_rate": 30}))

    with pytest.raises(SystemExit, match="problem"):
        main(["check", str(root), "--out", str(tmp_path / "out")])
    report = capsys.readouterr().out
    for slot, problem in [
        (0, "ticks.csv: has no column yaw"),
        (0, "ticks.csv: x cannot be read"),
        (0, "ticks.csv: y is empty or not finite in row 9"),
        (1, "ticks.csv: active holds the unknown button 'Q'"),
        (2, "ticks.csv: x, y and yaw disagree"),
        (3, "video.mp4: lasts 22.89 s, and its tick table 26.70 s at a tick_rate of 30"),
    ]:
        assert f"{round_id.player(root, slot)}/{problem}" in report


CLEAN = "tick,x,y,yaw,team_num,active\n0,1.5,2,359,2,forward back\n1,2.5,-3,1,2,\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n") + ",,,,,\r\n",
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t") + "  \n",
        CLEAN.replace(",", " , ").replace("tick", "Tick").replace("forward back", "['forward' 'back']"),
        "tick,x,y,yaw,team_num,forward,back,move_left,move_right\n0.0,1.5,2,359,2,1,TRUE,0,0\n1.0,2.5,-3,1,2,0,False,0,0",
    ],
    ids=["spreadsheet", "decimal comma", "tabs", "typed", "a column for each button"],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(tmp_path, text):
    (path := tmp_path / "ticks.csv").write_bytes(text.encode())
    ticks = read_ticks(path, DOOM)
    assert ticks.states.columns().tolist() == [[1.5, 2, 0, 359, 0, 1], [2.5, -3, 0, 1, 0, 1]]
    assert ticks.turns.tolist() == [[0, 0], [0, 2]]
    assert ticks.buttons(DOOM.buttons).tolist() == [[1, 1, 0, 0], [0, 0, 0, 0]]


def test_a_damaged_table_is_read_or_refused_by_name_and_never_crashes(tmp_path):
    rng = np.random.default_rng(0)
    path = tmp_path / "ticks.csv"
    refused = 0
    for _ in range(200):
        data = np.frombuffer(CLEAN.encode(), np.uint8).copy()
        data[rng.integers(len(data), size=2)] = rng.choice(list(b'\0\n\r",;.-e9\xff'), 2)
        path.write_bytes(data[: rng.integers(20, len(data) + 40)].tobytes())
        try:
            assert np.isfinite(read_ticks(path, DOOM).states.columns()).all()
        except InputError as error:
            refused += str(error).startswith(f"{path}: ")
    assert refused > 100
