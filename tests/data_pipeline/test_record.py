import dataclasses
import json

import numpy as np
import pytest

from data_pipeline import raycast
from data_pipeline.doom import arena, isolation, paint
from data_pipeline.recordings import Recordings
from tests.small import shipped_round
from wc_jax.cli.main import main
from wc_jax.evaluation.detector import Counts, count_players
from wc_jax.game import DOOM
from wc_jax.world.frames import state_cameras
from wc_jax.world.table import with_history


def check_round(played):
    """Checks the tables, and counts the players that the pictures show where the tables and labels put them."""
    stretch = played.stretch(0, played.latent_frames(0))
    table = with_history(DOOM, stretch.table)
    assert np.abs((table.history.yaw - table.states[..., 3] + 180) % 360 - 180).max() < 0.01
    assert np.ptp(stretch.states[..., :2], axis=0).max() > 64
    counts = []
    for slot in range(4):
        video = played.video(slot, (48, 64), len(stretch.source_frames))
        counts.append(
            count_players(
                DOOM, video, stretch.states, played.seat(slot).teams, slot, played.screen_share(slot, stretch)
            )
        )
    panels = json.loads((played.id.folder(played.root) / "paint.json").read_text())
    assert {panel["surface"] for panel in panels} == set(arena.PANELS)
    return Counts(*map(np.sum, zip(*counts, strict=True)))


def test_the_shipped_round_is_consistent():
    counts = check_round(shipped_round())
    assert counts.rendered > 0.9 * counts.scored > 500
    assert counts.unmatched < 0.2 * counts.blobs  # The edge between a brown wall and a blue one reads as red.


@pytest.mark.skipif(not isolation.available(), reason="the engine would open a port on every interface")
def test_a_recorded_match_is_consistent_and_is_not_recorded_twice(tmp_path):
    command = ["record", "--matches", "1", "--seconds", "8", "--out", str(tmp_path)]
    main(command)
    played = Recordings.open(tmp_path).find(None)
    counts = check_round(played)
    assert counts.rendered > 0.7 * counts.scored > 0  # A match is not repeatable, and this one is short.
    written = played.file(0, "video.mp4").stat().st_mtime_ns
    main(command)
    assert played.file(0, "video.mp4").stat().st_mtime_ns == written
    with pytest.raises(SystemExit, match=r"holds another run \(seed is 0, not 1\)"):
        main([*command, "--seed", "1"])


def test_without_a_private_network_recording_stops_and_names_the_flag(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match="--allow-open-port"):
        main(["record", "--matches", "1", "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def depth(states, grid):
    mesh = shipped_round().mesh
    return raycast.map_depth(DOOM, mesh, state_cameras(DOOM, states), grid)


def test_depth_is_the_distance_to_wall_pillar_floor_and_ceiling():
    open_view, at_pillar = depth(np.array([[20.0, 0, 0, 0, 0, 1], [0, 144, 0, 0, 0, 1]]), (5, 5))
    np.testing.assert_allclose(open_view[:, 2], [87 / 0.5, 300, 300, 41 / 0.25, 41 / 0.5], rtol=1e-4)
    assert at_pillar[2, 2] == pytest.approx(144 - 32)


def test_no_ray_leaves_the_arena():
    rng = np.random.default_rng(0)
    states = np.array([[*arena.free_point(rng), 0, rng.uniform(0, 360), rng.uniform(-80, 80), 1] for _ in range(200)])
    assert depth(states, (12, 16)).max() < DOOM.far


def test_ray_cast_shares_pick_the_players_that_the_engines_labels_do():
    played = shipped_round()
    stretch, mesh = played.stretch(0, 97), played.mesh
    cast = np.stack([raycast.screen_share(DOOM, mesh, stretch.states, slot) for slot in range(4)]) > 0.005
    labelled = np.stack([played.screen_share(slot, stretch) for slot in range(4)]) > 0.005
    assert (cast & labelled).sum() > 0.9 * (cast | labelled).sum()


def test_the_recording_has_the_right_paint_and_another_matchs_paint_is_wrong():
    played = shipped_round()
    mesh, panels = (
        played.mesh,
        paint.read_panels(played.id.folder(played.root)),
    )
    repainted = [dataclasses.replace(panel, paint="white" if panel.paint == "blue" else "blue") for panel in panels]
    states, videos = played.stretch(0, 97).states, np.stack([played.video(slot, (48, 64), 385) for slot in range(4)])
    right, wrong = (
        np.sum([paint.first_sights(DOOM, mesh, some, states[t:], videos[:, t:]) for t in range(0, 300, 60)], 0)
        for some in (panels, repainted)
    )
    assert right[0] == right[1] >= 3
    assert wrong[0] == 0
