import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest

from data_pipeline.doom import arena, isolation
from tests.small import CLOCK, extrapolation_errors, shipped_round, states_of
from wc_jax.cli.main import main
from wc_jax.data import raycast
from wc_jax.data.recordings import Recordings
from wc_jax.evaluation import paint
from wc_jax.evaluation.detector import Counts, count_players
from wc_jax.game import DOOM
from wc_jax.world.table import with_history


def check_round(game_round):
    """Checks the tables, and counts the players that the pictures show where the tables and labels put them."""
    segment = game_round.segment(0, game_round.latent_frames(0, CLOCK), CLOCK)
    table = with_history(DOOM, segment.table)
    assert np.abs((table.history.yaw - table.states.yaw + 180) % 360 - 180).max() < 0.01
    assert np.ptp(segment.states.position[..., :2], axis=0).max() > 64
    counts = []
    for slot in range(4):
        video = game_round.video(slot, (48, 64), len(segment.source_frames))
        counts.append(
            count_players(
                DOOM,
                video,
                segment.states,
                teams=game_round.info(slot).teams,
                slot=slot,
                share=game_round.screen_share(slot, segment),
            )
        )
    panels = json.loads((game_round.id.folder(game_round.root) / "paint.json").read_text())
    assert {panel["surface"] for panel in panels} == set(arena.PANELS)
    return Counts(*map(np.sum, zip(*counts, strict=True)))


def test_the_shipped_round_is_consistent():
    counts = check_round(shipped_round())
    assert counts.rendered > 0.9 * counts.scored > 500
    assert counts.unmatched < 0.2 * counts.blobs  # The edge between a brown wall and a blue one reads as red.


@pytest.mark.skipif(not isolation.available(), reason="the engine would open a port on every interface")
def test_a_recorded_match_is_consistent_and_is_not_recorded_twice(tmp_path):
    command = ["record", "--matches", "1", "--seconds", "20", "--out", str(tmp_path)]
    main(command)
    game_round = Recordings.open(tmp_path).find(None)
    counts = check_round(game_round)
    assert counts.rendered > 0.7 * counts.scored > 0  # The match is short.
    errors, gaps = np.concatenate([extrapolation_errors(game_round, slot, 1) for slot in range(4)], 1)
    assert (errors[gaps > 30] > 0.1).mean() < 0.01  # Every engine applies each key in the frame that its table says.
    written = game_round.file(0, "video.mp4").stat().st_mtime_ns
    main(command)
    assert game_round.file(0, "video.mp4").stat().st_mtime_ns == written
    with pytest.raises(SystemExit, match=r"holds another run \(seed is 0, not 1\)"):
        main([*command, "--seed", "1"])


def test_a_player_in_the_other_teams_suit_fails_the_match():
    engine = pytest.importorskip("data_pipeline.doom.engine")
    red = np.tile(np.uint8([[140, 20, 20], [128, 128, 128]]), (40, 1))
    engine._require_suit(1, red, 30)
    engine._require_suit(0, red[:20], 30)  # So few pixels could be a hand's.
    with pytest.raises(RuntimeError, match="wrong suit"):
        engine._require_suit(0, red, 30)


def test_without_a_private_network_recording_stops_and_names_the_flag(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match="--allow-open-port"):
        main(["record", "--matches", "1", "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def test_only_recording_needs_vizdoom(tmp_path):
    code = f"""
import sys
sys.modules["vizdoom"] = None
import data_pipeline.prepare, wc_jax.env, wc_jax.play.game, wc_jax.training.ablation
from wc_jax.cli.main import main
main(["record", "--matches", "1", "--out", "{tmp_path}/out"])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith("error: the real game needs ViZDoom")
    assert not (tmp_path / "out").exists()


def depth(states, grid):
    mesh = shipped_round().mesh
    return raycast.map_depth(DOOM, mesh, states_of(states).camera(DOOM), grid)


def test_depth_is_the_distance_to_wall_pillar_floor_and_ceiling():
    open_view, at_pillar = depth(np.array([[20.0, 0, 0, 0, 0, 1], [0, 144, 0, 0, 0, 1]]), (5, 5))
    np.testing.assert_allclose(open_view[:, 2], [87 / 0.5, 300, 300, 41 / 0.25, 41 / 0.5], rtol=1e-4)
    assert at_pillar[2, 2] == pytest.approx(144 - 32)


def test_no_ray_leaves_the_arena():
    rng = np.random.default_rng(0)
    states = np.array([[*arena.free_point(rng), 0, rng.uniform(0, 360), rng.uniform(-80, 80), 1] for _ in range(200)])
    assert depth(states, (12, 16)).max() < DOOM.far


def test_ray_cast_shares_pick_the_players_that_the_engines_labels_do():
    game_round = shipped_round()
    segment = game_round.segment(0, 97, CLOCK)
    mesh = game_round.mesh
    cast = np.stack([raycast.screen_share(DOOM, mesh, segment.states, slot) for slot in range(4)]) > 0.005
    labelled = np.stack([game_round.screen_share(slot, segment) for slot in range(4)]) > 0.005
    assert (cast & labelled).sum() > 0.9 * (cast | labelled).sum()


def test_the_recording_has_the_right_paint_and_another_matchs_paint_is_wrong():
    game_round = shipped_round()
    mesh = game_round.mesh
    panels = paint.read_panels(game_round.id.folder(game_round.root))
    repainted = [dataclasses.replace(panel, paint="white" if panel.paint == "blue" else "blue") for panel in panels]
    states = game_round.segment(0, 97, CLOCK).states
    videos = np.stack([game_round.video(slot, (48, 64), 385) for slot in range(4)])
    right, wrong = (
        np.sum(
            [
                paint.right_terms(paint.sights(DOOM, mesh, some, states[t:], dict(enumerate(videos[:, t:]))))
                for t in range(0, 300, 60)
            ],
            0,
        )
        for some in (panels, repainted)
    )
    assert right[0] == right[1] >= 3
    assert wrong[0] == 0

    def sights(videos, start=0):
        return paint.sights(DOOM, mesh, panels, states[start:], dict(enumerate(videos[:, start:])))

    def agreement(videos):
        seen = sights(videos)
        return np.sum([paint.agreement_terms(seen, name) for name in paint.COLOURS], 0)

    faded = videos / 2 + videos.max(-1, keepdims=True) / 2
    real, mixed = ({name for t in range(0, 300, 30) for name in sights(x[:1], t).unseen} for x in (videos, faded))
    assert real <= {panel.paint for panel in panels}
    assert paint.MIXED in mixed
    assert set(sights(videos[:2]).settled) == {True}
    assert False in sights(np.concatenate([videos[:2, :300], videos[:2, 300:, ..., ::-1]], 1)).settled

    both, either = agreement(videos)
    assert both == either >= 3
    videos[1:] = videos[1:].max(-1, keepdims=True)  # Now only one client draws any colour.
    both, either = agreement(videos)
    assert both == 0 < either
