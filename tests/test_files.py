import dataclasses
import json
import subprocess
import sys

import pytest

from wc_jax import formats
from wc_jax.errors import InputError
from wc_jax.game import COUNTER_STRIKE, DOOM, Game
from wc_jax.system.files import atomic_folder, atomic_write, lock_workdir, pop_format, require_new


def test_a_failed_write_leaves_the_old_file_and_no_scratch(tmp_path):
    (tmp_path / "out").write_text("old")
    with pytest.raises(ZeroDivisionError), atomic_write(tmp_path / "out") as draft:
        draft.write_text("new")
        draft.write_text(str(1 / 0))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out", "old")]


def enter(folder, job):
    with lock_workdir(folder, "job.json", job):
        pass


def test_a_folder_belongs_to_one_job_and_one_writer(tmp_path):
    with lock_workdir(tmp_path, "job.json", {"a": {"b": (1,)}}), pytest.raises(InputError, match="another process"):
        enter(tmp_path, {"a": {"b": (1,)}})
    enter(tmp_path, {"a": {"b": (1,)}})
    with pytest.raises(InputError, match=r"a\.b is \[1\], not \[2\]"):
        enter(tmp_path, {"a": {"b": (2,)}})


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="already holds other files"):
        enter(tmp_path, {})
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("game", [DOOM, COUNTER_STRIKE], ids=lambda game: game.name)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_game_survives_json(tmp_path, game, encoding):
    (tmp_path / "game.json").write_text(json.dumps({"format": 1, **dataclasses.asdict(game)}), encoding)
    assert formats.read(tmp_path / "game.json", "recordings", Game) == game


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 4}, "format is 4"),
        ({"format": True}, "format: .* valid integer"),
        ({"eye_hieght": 41}, "eye_hieght: unknown key"),
        ({"teams": [{"id": "red"}]}, "teams.0.id: .*integer"),
        ({"tick_rate": 0}, "tick_rate must be positive"),
        ({"far": float("nan")}, "far: .*finite"),
        ({"field_buttons": ["fly"]}, "buttons must list fly"),
    ],
)
def test_a_bad_description_is_refused_by_key(tmp_path, change, message):
    (tmp_path / "game.json").write_text(json.dumps({"format": 1, **dataclasses.asdict(DOOM), **change}))
    with pytest.raises(InputError, match=f"game.json: {message}"):
        formats.read(tmp_path / "game.json", "recordings", Game)


@pytest.mark.parametrize("text", ["", "{,}", "[" * 100_000, " " * 5_000_000], ids=["empty", "broken", "deep", "large"])
def test_text_that_is_no_description_is_refused(tmp_path, text):
    (tmp_path / "game.json").write_text(text)
    with pytest.raises(InputError, match=r"not valid JSON|larger than"):
        formats.read(tmp_path / "game.json", "recordings", Game)


@pytest.mark.parametrize("exists", [False, True])
def test_an_output_folder_has_one_writer_and_outlives_a_killed_one(tmp_path, exists):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    code = f"with files.atomic_folder(Path({str(out)!r})) as draft: (draft / 'old').touch(); os._exit(0)"
    subprocess.run(
        [sys.executable, "-c", f"import os; from pathlib import Path; from wc_jax.system import files\n{code}"]
    )
    assert list(tmp_path.rglob("old"))
    require_new(out)
    with atomic_folder(out) as draft:
        (draft / "new").touch()
        with pytest.raises(InputError, match="another process is writing here"), atomic_folder(out):
            pass
    assert sorted(tmp_path.rglob("*")) == [out, out / "new"]


@pytest.mark.parametrize("typed", [2, 2.0, "2"])
def test_a_format_is_read_however_its_number_is_typed(typed):
    assert pop_format({"format": typed}, "game.json", range(1, 3)) == 2
