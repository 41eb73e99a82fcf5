import json
import shutil
from itertools import pairwise

import chex
import cv2
import jax
import numpy as np
import pyarrow.parquet as pq
import pytest

from data_pipeline.doom import combat, isolation
from tests.small import SHIPPED_CLOCK as CLOCK
from tests.small import shipped_model, states_of
from wc_jax import Start
from wc_jax.api import starts
from wc_jax.cli.main import main
from wc_jax.data import dataset, raycast
from wc_jax.data.clips import CLIP_FRAMES
from wc_jax.data.recordings import Recordings
from wc_jax.evaluation import fights, held_out
from wc_jax.evaluation.combat import summarise
from wc_jax.evaluation.detector import Counts, body_boxes, count_players
from wc_jax.evaluation.mosaic import FloorPlan, Mosaic
from wc_jax.game import DEATHMATCH
from wc_jax.system.video import describe
from wc_jax.world.table import with_history

needs_engine = pytest.mark.skipif(not isolation.available(), reason="the engine would open a port on every interface")
SIZE = 120, 160


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """One match, both as the held-out match 1 and as the training match 2."""
    root = tmp_path_factory.mktemp("deathmatch")
    main(["record", "--deathmatch", "--matches", "1", "--seconds", "18", "--out", str(root)])
    shutil.copytree(root / "rounds/match_id=1", root / "rounds/match_id=2")
    return Recordings.open(root)


@pytest.fixture(scope="module")
def match(recordings):
    """The round, all of it as a segment, and its videos [P, T, height, width, 3]."""
    game_round = recordings.find(None)
    segment = game_round.segment(0, game_round.latent_frames(0, CLOCK), CLOCK)
    return (
        game_round,
        segment,
        np.stack([game_round.video(slot, SIZE, len(segment.source_frames)) for slot in range(4)]),
    )


def column(game_round, name):
    """A column of all tick tables, [T, P]."""
    return np.stack([pq.read_table(ticks.path)[name].to_numpy() for ticks in game_round.ticks.values()], 1)


@needs_engine
def test_the_tables_account_for_every_wound_and_death(match):
    game_round, segment, _ = match
    health, shot, hit = (column(game_round, name) for name in ("health", "shot", "hit"))
    states = segment.states
    teams = game_round.info(0).teams
    np.testing.assert_array_equal(shot, segment.table.held(DEATHMATCH, "attack"))
    np.testing.assert_array_equal(states.alive, health > 0)
    wounds = (hit[..., None] == np.arange(4)).sum(1)
    np.testing.assert_array_equal(-np.diff(health, axis=0)[states.alive[:-1]], 5 * wounds[1:][states.alive[:-1]])
    assert 0.1 < (hit[shot] >= 0).mean() < 0.9
    for time, shooter in np.argwhere(hit >= 0):
        ahead, beside = combat.line_of_fire(states[time].pose(), shooter)
        assert shot[time, shooter]
        assert teams[hit[time, shooter]] != teams[shooter]
        assert ahead[hit[time, shooter]] > 0
        assert beside[hit[time, shooter]] < 40  # Half a body's diagonal, and the step that both make after the shot.
    gaps = [(slot, a.stop, b.start) for slot in range(4) for a, b in pairwise(game_round.lives(slot, CLOCK))]
    assert len(gaps) >= 3
    for slot, death, respawn in gaps:
        assert respawn - death == 40
        assert not np.ptp(states.position[death:respawn, slot], axis=0).any()
        assert health[respawn, slot] == 100


@needs_engine
def test_the_combat_rule_hits_whom_the_engine_does(match):
    scores = summarise([match[0]], shipped_model().state_model.floors)
    assert scores["hit_precision"]["value"] >= 0.95
    assert scores["hit_recall"]["value"] >= 0.95
    assert scores["right_deaths"]["value"] > 0.5


@needs_engine
def test_a_view_shows_its_team_and_a_flash_in_just_the_frames_of_a_shot(match):
    game_round, segment, videos = match
    shot = column(game_round, "shot")
    alive = segment.states.alive
    for slot, weapon in enumerate(["steel", "steel", "brass", "brass"]):
        own = videos[slot, alive[:, slot]].astype(int)
        assert {DEATHMATCH.weapons[index] for index in game_round.ticks[slot].weapons} == {weapon}
        assert ((own[:, 116, 74, 0] - own[:, 116, 74, 2] > 60) == (weapon == "brass")).all()
        flash = own[:, 98:101, 78:82].min((1, 2, 3)) > 230
        assert flash.any()
        assert (flash != shot[alive[:, slot], slot]).sum() <= 2  # Another's flash may be in the same place.


@needs_engine
def test_others_see_the_flash_in_the_same_frames(match):
    game_round, segment, videos = match
    shot = column(game_round, "shot")
    right = []
    for slot in range(4):
        boxes = body_boxes(DEATHMATCH, segment.states, slot, SIZE)
        share = game_round.screen_share(slot, segment)
        calm = segment.states.alive[:, slot] & ~shot[:, slot] & ((share > 0).sum(1) == 1)
        for time, other in np.argwhere(calm[:, None] & (share > 0.01) & (np.abs(boxes[..., 0] - 70) < 40)):
            right.append((shot[time, other], ((videos[slot, time].min(-1) > 240).sum() > 4) == shot[time, other]))
    firing, agrees = np.transpose(right)
    assert agrees[firing].mean() > 0.6  # A flash may be behind a pillar, or be dimmed by distance.
    assert agrees[~firing].all()


@needs_engine
def test_a_fight_scores_when_it_is_blurred_and_not_when_it_is_late(match):
    game_round, segment, videos = match
    videos = videos.round().astype(np.uint8)

    def scores(change):
        views = ((change(video), video, segment.states, slot) for slot, video in enumerate(videos))
        top, bottom = sum(fights.terms(DEATHMATCH, game_round.mesh, *view) for view in views).T
        return dict(zip(fights.MEASURES, top / bottom, strict=True))

    assert min(scores(lambda video: np.stack([cv2.blur(frame, (3, 3)) for frame in video])).values()) > 0.75
    assert max(scores(lambda video: np.roll(video, 60, 0)).values()) < 0.4
    assert scores(lambda video: np.roll(video, 4, 0))["falls"] < 0.4


@needs_engine
def test_the_detector_finds_the_living_and_ignores_weapons_and_the_dead(recordings):
    segments = held_out.segment_ids(recordings, 36, CLOCK)
    counts = []
    deaths = 0
    for game_round, slots, segment, recorded, _ in held_out.examples(
        recordings, segments, CLOCK, shipped_model().autoencoder
    ):
        alive = segment.states.alive
        assert alive[0].all()
        assert slots == np.flatnonzero(alive.all(0)).tolist()
        deaths += 4 - len(slots)
        for slot, video in zip(slots, recorded, strict=True):
            share = game_round.screen_share(slot, segment)
            teams = game_round.info(slot).teams
            counts.append(count_players(DEATHMATCH, video, segment.states, teams=teams, slot=slot, share=share))
            assert not counts[-1].scored[~alive].any()
    total = Counts(*map(np.sum, zip(*counts, strict=True)))
    assert deaths
    assert total.rendered > 0.9 * total.scored > 100
    assert total.unmatched < 0.2 * total.blobs


@pytest.mark.slow
@needs_engine
def test_clips_lie_within_a_life_and_remember_earlier_deaths(recordings, match, tmp_path, monkeypatch):
    _, segment, _ = match
    monkeypatch.setattr("wc_jax.system.machine.usable_cores", lambda: 4)  # Each of the two parts gets a process.
    main(["prepare", str(recordings.root), "--autoencoder", "doom", "--out", str(tmp_path)])
    whole = jax.device_get(with_history(DEATHMATCH, segment.table))
    clips = list(dataset.TrainingSet.open(tmp_path).split(dataset.TRAIN).clips)
    poses = whole.states.pose()
    covered = np.zeros_like(whole.states.alive)
    for clip in clips:
        players = clip.frames.players
        (start,) = np.flatnonzero((poses == players.states[0].pose()).all((1, 2)))
        covered[start : start + CLIP_FRAMES, clip.info.slot] = True
        assert players.states.alive[:, clip.info.slot].all()
        expected = jax.tree.map(lambda x, start=start: x[start : start + CLIP_FRAMES], whole.history)
        chex.assert_trees_all_equal(players.history.replace(yaw=None), expected.replace(yaw=None))
    assert covered.sum() > 0.9 * whole.states.alive.sum()
    assert any(clip.frames.players.history.frames_dead[0].max() > 1 for clip in clips)
    assert any(clip.choices.mask.any() for clip in clips)


@needs_engine
def test_respawns_pass_the_check_and_computed_labels_see_those_who_came_back(recordings, match, tmp_path):
    game_round, segment, _ = match
    shutil.copytree(recordings.root, tmp_path / "bare", ignore=shutil.ignore_patterns("visibility.npz", "match_id=2"))
    main(["check", str(tmp_path / "bare"), "--out", str(tmp_path / "check")])
    bare = Recordings.open(tmp_path / "bare").find(None)
    alive = segment.states.alive
    came_back = alive & (np.cumsum(~alive, 0) > 0)
    cast = np.stack([bare.visible(slot, segment) for slot in range(4)])
    plain = np.stack([(game_round.screen_share(slot, segment) > 0.005) & alive[:, slot, None] for slot in range(4)])
    assert cast[plain & came_back].mean() > 0.9


@needs_engine
def test_players_size_and_layouts_are_options(tmp_path):
    options = ["--players", "3", "--size", "150", "200", "--layouts", "2", "--seconds", "3", "--out", str(tmp_path)]
    for match, name in (1, "arena"), (2, "arena"):  # They stand for matches that were recorded earlier.
        (tmp_path / f"rounds/match_id={match}/map_name={name}/round=01").mkdir(parents=True)
    record = {"frames": 65, "seed": 0, "players": 3, "size": [150, 200], "layouts": 2}
    (tmp_path / "recorder.json").write_text(json.dumps(record))
    main(["record", "--matches", "3", *options])
    game_round = Recordings.open(tmp_path).find("3-arena2-r01")
    segment = game_round.segment(0, 65, CLOCK)
    assert game_round.info(0).teams.tolist() == [2, 2, 3]
    assert describe(game_round.file(2, "video.mp4")).size == (150, 200)
    assert (tmp_path / "maps/arena.glb").read_bytes() != (tmp_path / "maps/arena2.glb").read_bytes()
    cast = np.stack([raycast.screen_share(game_round.game, game_round.mesh, segment.states, s) for s in range(3)])
    labelled = np.stack([game_round.screen_share(slot, segment) for slot in range(3)])
    assert (labelled[cast > 0.003] > 0).mean() > 0.95  # The mesh has the pillars that the engine draws.
    assert (cast[labelled > 0.003] > 0).mean() > 0.95


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--players", "9"], "--players: .* from 2 to 8"), (["--size", "200", "320"], "--size: .* 240 320")],
)
def test_what_the_engine_cannot_do_is_refused(tmp_path, options, message):
    with pytest.raises(SystemExit, match=message):
        main(["record", "--matches", "1", "--out", str(tmp_path / "out"), *options])
    assert not (tmp_path / "out").exists()


def test_a_start_without_a_weapon_holds_its_teams():
    autoencoder = shipped_model().autoencoder
    latent = np.zeros(autoencoder.config.latent_shape)
    given = [(None, None), (None, None), (3, None), (3, "steel")]
    begun = [Start(None, [0] * 5, team, weapon=weapon, latent=latent) for team, weapon in given]
    replay = starts.first_frame(DEATHMATCH, CLOCK, autoencoder, begun, map_name="arena")
    assert [DEATHMATCH.weapons[index] for index in replay.players.weapons[0]] == ["steel", "brass", "brass", "steel"]


def test_a_rollouts_mosaic_shows_no_view_of_the_dead():
    plan = FloorPlan(np.zeros((0, 2, 2)), np.zeros((1, 2)))
    mosaic = Mosaic(DEATHMATCH, [0], np.array([2]), size=SIZE, plan=plan)
    view = np.full((1, *SIZE, 3), 200, np.uint8)
    living, dead = (mosaic.draw(view, states_of([[0, 0, 0, 0, 0, alive]]))[60, 60] for alive in (1, 0))
    assert (living == 200).all()
    assert (dead < 100).all()
