"""The bots of a deathmatch. Beside all that peaceful bots do, they shoot, miss, chase and hide.

They fight for the camera and not to win. Each life is given a span, before which the others only wound its player and
after which they hunt it. So most lives are long enough for a clip, and deaths still come often.
"""

import numpy as np

from data_pipeline.doom import arena, combat
from data_pipeline.doom.bots import Bot
from data_pipeline.doom.engine import Action, Snapshot
from wc_jax.game import DEATHMATCH

_SPAN = 150, 220  # The range of a life's span, in frames.
_SHORT_SPAN = 20, 150  # That of the first lives, so that they do not all end together, and of a few others.
_SHORT_SHARE = 0.1
_SPARED_HEALTH = 30  # A player who is not hunted and has no more than this is not shot at.
_WIDE_OF = 36.0  # A shot that is aimed this many u beside a player will miss, though both move before it is fired.
_BURST = 2, 12  # The range of a burst's frames.
_SPAWN_GAP = 96.0  # Nobody can cross this many u before a respawn takes effect.
# The probabilities in each frame of beginning to do something.
_FIRE_AT_HUNTED = 0.5
_FIRE_AT_ENEMY = 0.06
_FIRE_AT_NOTHING = 0.012
_HUNT = 0.15
_HIDE_WHEN_HIT = 0.04


class Fight:
    """The bots of all players, and the clock of each one's life. `teams` [P] tells who fights whom."""

    def __init__(self, bots: list[Bot], teams: np.ndarray, layout: arena.Layout, rng: np.random.Generator) -> None:
        self.bots = bots
        self.teams = teams
        self.layout = layout
        self.rng = rng
        self.span_left = rng.integers(_SHORT_SPAN[0], _SPAN[1], len(bots))
        self.frames_dead = np.zeros(len(bots), int)
        self.burst_left = np.zeros(len(bots), int)
        self.health = np.full(len(bots), combat.RULE.health)

    def act(self, now: Snapshot) -> list[Action]:
        """Returns every player's action for the frame after the next."""
        self.span_left -= 1
        self.frames_dead = np.where(now.alive, 0, self.frames_dead + 1)
        taken = list(now.poses[:, :2])
        actions = []
        for slot, bot in enumerate(self.bots):
            if now.alive[slot]:
                self._plan(bot, now)
                keys, turn = bot.act(now.poses, np.hypot(*now.velocities[slot]) / DEATHMATCH.fps)
                actions.append(Action(keys | {"attack"} if self._fires(slot, now) else keys, turn))
            elif self.frames_dead[slot] == combat.RULE.frames_dead - 1:
                taken.append(arena.lonely_point(self.rng, self.layout, taken, _SPAWN_GAP))
                self.span_left[slot] = self.rng.integers(*(_SHORT_SPAN if self.rng.random() < _SHORT_SHARE else _SPAN))
                self.burst_left[slot] = 0
                actions.append(Action(respawn=taken[-1]))
            else:
                actions.append(Action())
        self.health = now.health
        return actions

    def _enemies(self, slot: int, now: Snapshot) -> np.ndarray:
        """Returns which players [P] are living enemies of the one in `slot`."""
        return now.alive & (self.teams != self.teams[slot])

    def _plan(self, bot: Bot, now: Snapshot) -> None:
        """May send a bot after an enemy whose span is over, or behind a pillar if it has just been hit."""
        enemies = self._enemies(bot.slot, now)
        hunted = enemies & (self.span_left < 0)
        here = now.poses[bot.slot, :2]
        distances = np.linalg.norm(now.poses[:, :2] - here, axis=1)
        if hunted.any():
            if not (bot.aim == 0 and hunted[bot.rival]) and self.rng.random() < _HUNT:
                bot.chase(int(np.where(hunted, distances, np.inf).argmin()), int(self.rng.integers(40, 80)))
        elif now.health[bot.slot] < self.health[bot.slot] and self.rng.random() < _HIDE_WHEN_HIT:
            pillars = np.array(list(self.layout.pillars))
            pillar = pillars[np.linalg.norm(pillars - here, axis=1).argmin()]
            away = pillar - now.poses[np.where(enemies, distances, np.inf).argmin(), :2]
            cover = pillar + 2.5 * arena.PILLAR_HALF * away / np.linalg.norm(away)
            bot.run_to(cover, int(self.rng.integers(30, 60)))

    def _fires(self, slot: int, now: Snapshot) -> bool:
        """Returns whether a bot holds attack. It fires in bursts, at enemies and now and then at nothing."""
        ahead, beside = combat.line_of_fire(now.poses, slot)
        aimed_at = self._enemies(slot, now) & (ahead > 0) & (beside < _WIDE_OF + 0.1 * ahead)
        for other in np.flatnonzero(aimed_at):
            aimed_at[other] = arena.in_sight(self.layout, now.poses[slot, :2], now.poses[other, :2])
        hunted = self.span_left < 0
        self.burst_left[slot] -= 1
        has_killed = ((self.frames_dead == 1) & (ahead > 0) & (beside < _WIDE_OF)).any()  # A flash would hide the fall.
        if has_killed or (aimed_at & ~hunted & (now.health <= _SPARED_HEALTH)).any():
            self.burst_left[slot] = 0
        elif self.burst_left[slot] < 0:
            chance = _FIRE_AT_ENEMY if aimed_at.any() else _FIRE_AT_NOTHING
            if self.rng.random() < (_FIRE_AT_HUNTED if (aimed_at & hunted).any() else chance):
                self.burst_left[slot] = self.rng.integers(*_BURST)
        return bool(self.burst_left[slot] > 0)
