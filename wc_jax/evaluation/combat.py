"""Scores the game's combat rule against the engine, with the recorded states and controls of whole rounds."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from wc_jax.data.rounds import Round
from wc_jax.evaluation import intervals
from wc_jax.game.combat import NOBODY, Hitscan
from wc_jax.world import shots
from wc_jax.world.floor import Floor
from wc_jax.world.frames import stack, take

_DEATH_FRAMES = 4  # By which a death may differ from the engine's.

_victims = jax.jit(shots.victims, static_argnums=0)


class Hits(NamedTuple):
    """Whom the N players in `slots` hit in each video frame after frame 0, or `NOBODY`, and who was alive, [T, N]."""

    slots: np.ndarray
    judged: np.ndarray  # By the rule.
    true: np.ndarray  # By the engine.
    alive: np.ndarray


def hits_of(game_round: Round, floors: Floor) -> Hits | None:
    """Judges every shot of a round as its client would, unless the engine's hits in each frame are not known."""
    game = game_round.game
    tables = list(game_round.ticks.values())
    if not game.combat or game.substeps > 1 or any(ticks.hits is None for ticks in tables):
        return None
    slots = np.array(list(game_round.ticks))
    times = np.arange(min(ticks.offsets[-1] for ticks in tables) + 1)
    columns = ((ticks.states, ticks.buttons((game.combat.button,)) > 0, ticks.hits) for ticks in tables)
    states, fires, true = stack((take(own, x.last_row(times)) for own, x in zip(columns, tables, strict=True)), 1)
    standing = states.alive[1:] | states.alive[:-1]  # The shot that kills a player finds it still standing.
    floor = take(floors, game_round.info(slots[0]).map_id)
    judged = []
    for index, ticks in enumerate(tables):
        enemies = np.array([other.team != ticks.team for other in tables])
        masks = {"others": standing & (slots != slots[index]), "targets": fires[1:, index] & enemies}
        found = _victims(game, floor, index, states[1:, index].camera(game), states.position, **masks)
        judged.append(np.append(slots, NOBODY)[found])
    return Hits(slots, np.stack(judged, 1), np.asarray(true, int)[1:], np.asarray(states.alive)[1:])


def _right_deaths(rule: Hitscan, hits: Hits) -> tuple[int, int]:
    """Returns how many of the engine's deaths the rule has too, at nearly that time, and how many there are."""
    right = []
    for slot, alive in zip(hits.slots, hits.alive.T, strict=True):
        damage = rule.damage * (hits.judged == slot).sum(1)
        edges = np.flatnonzero(np.diff(alive, prepend=False))
        for birth, death in zip(edges[::2], edges[1::2], strict=False):
            frames_dead = np.sum(damage[birth : death + 1].cumsum() >= rule.health)
            right.append(0 < frames_dead <= 1 + _DEATH_FRAMES)
    return sum(right), len(right)


def summarise(rounds: Sequence[Round], floors: Floor) -> dict[str, intervals.Interval]:
    """Returns the precision and the recall of the rule's hits in `rounds`, and its share of right deaths."""
    terms = []
    matches = []
    for game_round in rounds:
        if (rule := game_round.game.combat) and (hits := hits_of(game_round, floors)):
            right = np.sum((hits.judged == hits.true) & (hits.true != NOBODY))
            counts = (np.sum(victims != NOBODY) for victims in (hits.judged, hits.true))
            terms.append([*((right, count) for count in counts), _right_deaths(rule, hits)])
            matches.append(game_round.id.match)
    ratios = map(intervals.ByMatch(matches).ratio, zip(*terms, strict=True))
    return dict(zip(("hit_precision", "hit_recall", "right_deaths"), ratios, strict=False))
