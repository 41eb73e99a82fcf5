"""OpenCS2's layout, on a synthetic match."""

import json
import shutil
import subprocess
import sys
import time

import chex
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import trimesh

from data_pipeline import appearance
from data_pipeline.opencs2 import REPO
from tests import counter_strike as cs
from tests import hub as mock
from wc_jax.cli.main import main
from wc_jax.data import dataset, layout, meshes
from wc_jax.data.dataset import TrainingSet
from wc_jax.data.recordings import Recordings
from wc_jax.errors import InputError
from wc_jax.weights import release

SIZE = cs.FRAME
HELD_OUT = 2393226


@pytest.fixture
def prepared(opencs2):
    return TrainingSet.open(opencs2 / "set")


def test_a_match_with_every_quirk_is_prepared_with_labels_depth_and_memory(prepared):
    assert prepared.manifest.skipped == {
        "recordings shorter than 161 frames": 1,
        "recordings with a file that cannot be used": 1,
        "recordings with neither video nor latents": 3,
    }
    split = prepared.split(dataset.TRAIN)
    clips = {int(clip.info.slot): clip for clip in split.clips}
    assert list(clips) == [0, 1, 4, 5]
    frames = clips[5].frames
    assert np.flatnonzero(frames.controls.signals.flash).tolist() == [1, 2]
    assert frames.players.states.alive[:, 2].tolist() == [True] * 19 + [False] * 22
    assert frames.visible.any(0).tolist() == [slot not in (5, 9) for slot in range(10)]
    assert 40 < clips[5].depth.min() < clips[5].depth.max() < 480
    assert split.index.has_memory[:3].any((0, 2)).all()
    assert not split.index.has_memory[3].any()  # Its teammates have no video.


@pytest.mark.parametrize(
    ("column", "message"),
    [("media_bytes", "index says"), ("video_frames", "index says"), ("capture_start_tick", "begins at tick 118864")],
)
def test_a_recording_that_differs_from_the_index_is_left_out(opencs2, tmp_path, column, message):
    root = shutil.copytree(opencs2 / "recordings", tmp_path / "recordings")
    rows = pq.read_table(root / layout.OPENCS2_INDEX).to_pylist()
    rows[1][column] += 1
    pq.write_table(pa.Table.from_pylist(rows), root / layout.OPENCS2_INDEX)
    with pytest.raises(InputError, match=f"player=01.*{message}"):
        Recordings.open(root).find(None).views[1].source_frames  # noqa: B018
    recordings = Recordings.open(root)
    assert recordings.round(recordings.ids[0], lambda _: None).views[0].source_frames == cs.TICKS // 2


def test_a_latent_cache_is_imported_without_encoding_or_video(opencs2, prepared, tmp_path):
    root = shutil.copytree(opencs2 / "recordings", tmp_path / "recordings", ignore=shutil.ignore_patterns("*.mp4"))
    clip = prepared.split(dataset.TRAIN).clips[0]
    game_round = Recordings.open(opencs2 / "recordings").find(None)
    window = np.moveaxis(clip.frames.latents, -1, 1)[None]
    for name, arrays in (
        ("latents", {"win_000000": window, "win_000005": -window}),
        ("vislabels", game_round.views[0].visibility),
    ):
        (root / name).mkdir()
        np.savez(root / name / "1-de_mirage-r01-p00.npz", **arrays)
    main(cs.prepare(opencs2, root, tmp_path / "set"))
    first, second = TrainingSet.open(tmp_path / "set").split(dataset.TRAIN).clips
    chex.assert_trees_all_equal(first.frames.replace(controls=None), clip.frames.replace(controls=None))
    np.testing.assert_array_equal(second.frames.latents, -clip.frames.latents)
    np.testing.assert_array_equal(second.frames.players.states.position[0, 0], cs.poses(0)[10, :3])


def test_smoke_in_one_picture_fails_the_appearance_check(opencs2):
    game_round = Recordings.open(opencs2 / "recordings").find(None)
    cameras = cs.cameras_of(cs.poses(0)[[0, 8]])
    tan_half_fov = np.array([cs.GAME.tan_h, cs.GAME.tan_v])
    pictures = game_round.video(0, SIZE, 3)[::2]
    target, source = (
        appearance.PosedImage(camera, tan_half_fov, picture) for camera, picture in zip(cameras, pictures, strict=True)
    )
    distance, face = game_round.mesh.cast(cameras[0, :3, 3], cameras[0, None, :3, 2])
    hit = cameras[0, :3, 3] + distance * cameras[0, :3, 2], game_round.mesh.normals(face)[0], (4, 5)
    assert appearance.token_matches(target, source, *hit)
    assert not appearance.token_matches(target, source._replace(picture=source.picture // 4 + 100), *hit)


def test_only_the_opaque_part_of_a_visual_mesh_blocks_sight(tmp_path):
    scene = trimesh.Scene()
    names = ["glass", "materials/tools/clip", "smoke", "wall"]
    for index, name in enumerate(names, 1):
        slab = trimesh.creation.box(bounds=[(100 * index, -50, 0), (100 * index + 1, 50, 100)])
        material = trimesh.visual.material.PBRMaterial(name, alphaMode="BLEND" if name == "glass" else None)
        slab.visual = trimesh.visual.TextureVisuals(material=material)
        scene.add_geometry(slab, transform=cs.TO_GLTF)

    def tag_smoke(tree):
        tree["materials"][2]["extras"] = {"vmat": {"ShaderName": "csgo_effects.vfx"}}

    (path := tmp_path / "map.glb").write_bytes(trimesh.exchange.gltf.export_glb(scene, tree_postprocessor=tag_smoke))
    assert meshes.read_visual(path).cast(np.array([0, 0, 50]), np.eye(3)[:1])[0] == pytest.approx(400)
    cs.ROOM.export(path)
    with pytest.raises(InputError, match="not placed as in a collision export"):
        meshes.read_collision(path)


def test_fetch_states_the_size_first_and_takes_only_the_chosen_matches(tmp_path, monkeypatch, capsys):
    site = tmp_path / "hub" / "datasets" / REPO
    rows = []
    for match, name in (1, "de_mirage"), (2, "de_mirage"), (1, "de_nuke"), (HELD_OUT, "de_mirage"):
        player = layout.RoundId(match, name, 1).player(site, 0)
        player.mkdir(parents=True)
        address = {}
        for file in ("video.mp4", "ticks.parquet"):
            (player / file).write_text(f"{match} {file}")
            address[file] = f"hf://datasets/{REPO}@main/{(player / file).relative_to(site)}"
        rows.append(
            {"match_id": match, "map_name": name, "media_bytes": 10**7, "video": {"path": address["video.mp4"]}}
        )
        rows[-1]["ticks_parquet_path"] = address["ticks.parquet"]
    (site / "index").mkdir()
    pq.write_table(pa.Table.from_pylist(rows), site / layout.OPENCS2_INDEX)

    (manifest := tmp_path / "hub" / release.DATA_REPO / layout.RESERVE).parent.mkdir(parents=True)
    manifest.write_text(json.dumps({"sets": {"rounds": {"windows": [["1-de_mirage-r02-p03", 0]]}}}))

    command = ["fetch", "--maps", "de_mirage", "--matches", "1", "--out", str(tmp_path / "out")]
    with mock.serving(tmp_path / "hub", tmp_path / "cache", monkeypatch) as downloads:
        with pytest.raises(SystemExit, match="pass --yes"):
            main(command)
        assert "4 files and 0.02 GB" in capsys.readouterr().out
        assert downloads == [layout.OPENCS2_INDEX, layout.RESERVE]
        for _ in range(2):
            main([*command, "--yes"])
        assert len(downloads) == 6
    layout.RoundId(1, "de_mirage", 2).folder(tmp_path / "out").mkdir()  # The authors evaluate on it.
    recordings = Recordings.open(tmp_path / "out")
    assert [[i.match for i in recordings.split(held_out=kind)] for kind in (False, True)] == [[1], [1, HELD_OUT]]


@pytest.mark.slow
def test_two_hosts_of_which_one_is_killed_make_the_same_set_as_one_left_alone(opencs2, prepared, tmp_path):
    root = shutil.copytree(opencs2 / "recordings", tmp_path / "recordings")
    out = tmp_path / "set"
    shutil.copytree(root / "rounds" / "match_id=1", root / "rounds" / f"match_id={HELD_OUT}")
    command = [*cs.prepare(opencs2, root, out), "--hosts", "2", "--host"]
    with subprocess.Popen([sys.executable, "-c", "from wc_jax.cli.main import main; main()", *command, "0"]) as process:
        while not (out / ".train-00000").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    main([*command, "1"])
    assert not (out / dataset.MANIFEST).exists()
    main([*command, "0"])
    assert not (out / ".train-00000").exists()
    for split in (dataset.TRAIN, dataset.HELD_OUT):
        chex.assert_trees_all_equal(
            list(TrainingSet.open(out).split(split).clips), list(prepared.split(dataset.TRAIN).clips)
        )
