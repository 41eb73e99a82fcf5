"""What the shipped `mini` has learnt, with each part of the paper's method removed alone.

It was not trained on the shipped rounds. The moments below were chosen by what their recordings show.
"""

import functools

import numpy as np
import pytest

import wc_jax
from wc_jax.evaluation import fights, held_out, paint
from wc_jax.evaluation.detector import Counts, count_players
from wc_jax.evaluation.scores import f1_terms

pytestmark = pytest.mark.slow

DEATHS = [(1, 145, (1, 2)), (2, 116, (2, 3)), (2, 230, (1, 3)), (4, 167, (2, 3))]
"""The match, the first frame and two views. Someone dies twelve frames later."""

FIRST_SIGHTS = [
    *[(1, 102, (2, 1)), (1, 111, (2, 0)), (3, 82, (0, 1)), (3, 99, (3, 2)), (3, 200, (2, 1))],
    *[(4, 40, (3, 0)), (4, 142, (3, 0)), (4, 158, (3, 1))],
]
"""The same. The first view shows a blue or yellow panel, which the second sees only later."""

mini = functools.cache(lambda: wc_jax.load("mini"))


def generated(moments, length, **modes):
    """Yields each moment's example, with the videos that its two clients generate."""
    model = mini()
    recordings = model.open_recordings(None)
    rounds = {name.match: name for part in (False, True) for name in recordings.split(held_out=part)}
    for seed, (match, start, slots) in enumerate(moments):
        place = held_out.SegmentId(rounds[match], start, length, slots)
        (example,) = held_out.examples(recordings, [place], model.clock, model.autoencoder)
        replay = example.game_round.replay(example.slots, example.segment, example.latents[:, :1])
        steps = model.replay(replay, seed=seed, states="recorded", **modes).play_back()
        yield example, np.concatenate([step.frames for step in steps], 1)


@functools.cache
def fight_scores(field):
    game = mini().game
    counts = []
    terms = []
    for (game_round, slots, segment, recorded, _), videos in generated(DEATHS, 24, field=field, scene="off"):
        for slot, video, true in zip(slots, videos, recorded, strict=True):
            view = {"teams": game_round.info(slot).teams, "share": game_round.screen_share(slot, segment)[1:]}
            counts.append(count_players(game, video[1:], segment.states[1:], slot=slot, **view))
            terms.append(fights.terms(game, game_round.mesh, video, true, segment.states, slot))
    f1 = np.divide(*f1_terms(Counts(*map(np.concatenate, zip(*counts, strict=True)))))
    return {"f1": f1} | dict(zip(fights.MEASURES, np.divide(*sum(terms).T), strict=True))


def right_colour(scene):
    seen = []
    for (game_round, slots, segment, *_), videos in generated(2 * FIRST_SIGHTS, 36, scene=scene):
        panels = paint.read_panels(game_round.id.folder(game_round.root))
        by_slot = dict(zip(slots, videos, strict=True))
        seen += paint.sights(mini().game, game_round.mesh, panels, segment.states, by_slot).first
    right, count = paint.right_terms(paint.Sights(seen), paint.COLOURS)
    assert count >= 2 * len(FIRST_SIGHTS)
    return right / count


def test_other_players_stand_fire_fall_and_stay_down_by_the_field():
    seeing, blind = fight_scores("on"), fight_scores("off")
    assert seeing["f1"] > 0.8
    assert blind["f1"] < 0.15  # About the F1 of frames that are scored against the states of another time.
    for measure in ("flashes", "falls", "corpses"):
        assert seeing[measure] > max(0.6, 2 * blind[measure]), measure
    assert min(seeing["own_flashes"], blind["own_flashes"]) > 0.9  # These come from the controls.


def test_without_scene_state_a_paint_that_only_a_peer_has_seen_is_right_less_than_half_as_often():
    shared = right_colour("on")
    alone = right_colour("off")
    assert shared > max(0.5, 2 * alone)


def test_it_takes_the_papers_four_steps_and_tracks_its_own_players():
    assert mini().spec.denoising_steps == 4
    session = mini().session(players=2, seed=0)
    first, *_, last = (session.step([wc_jax.Action(buttons=["forward"]), wc_jax.Action()]) for _ in range(3))
    walked, stood = np.linalg.norm(last.poses[:, -1, :2] - first.poses[:, 0, :2], axis=-1)
    assert walked > 20
    assert stood < 2
