"""Chooses the moment of a recorded round at which a game in the browser begins, and the order of its seats."""

import dataclasses
import itertools

import numpy as np

from wc_jax.api.model import WorldModel
from wc_jax.client.replay import Replay
from wc_jax.data.rounds import Round
from wc_jax.game.clock import Clock
from wc_jax.net.session_config import SessionConfig
from wc_jax.rollout.inputs import replay_for_peers

_NEAREST = 5.0  # In body widths. A view of someone who is nearer shows little of the map.
_OTHER_SEATS = 0.1  # What a good view from any seat counts, beside those of the first two.


def _can_begin_later(game_round: Round) -> bool:
    """Returns whether the round has pictures of every moment at little cost, and knows who is in them."""
    has = [
        [view.file(name).exists() for name in ("video.mp4", "visibility.npz", "latents.npz")]
        for view in game_round.views.values()
    ]
    return len(has) > 1 and all(files == [True, True, False] for files in has)


def seat_order(game_round: Round) -> list[int]:
    """Returns the slots in the order in which they become seats. Teams take turns, if they can begin face to face."""
    slots = list(game_round.views)
    if not _can_begin_later(game_round):
        return slots
    teams = {slot: game_round.ticks[slot].team for slot in slots}
    by_team = ([slot for slot in slots if teams[slot] == team] for team in dict.fromkeys(teams.values()))
    return [slot for turn in itertools.zip_longest(*by_team) for slot in turn if slot is not None]


def best_moment(game_round: Round, clock: Clock) -> int:
    """Returns the source frame at which all are alive, and the first two seats see each other best."""
    if not _can_begin_later(game_round):
        return 0
    slots = seat_order(game_round)
    frames = min(game_round.views[slot].latent_frames(clock) for slot in slots) - clock.block
    segment = game_round.segment(0, max(frames, 1), clock, gap=None)
    states = segment.states[:, slots]
    places = states.position[..., 0] + 1j * states.position[..., 1]
    offsets = (places[:, None] - places[..., None]) * np.exp(-1j * np.radians(states.yaw))[..., None]
    sees = np.stack([game_round.visible(slot, segment)[:, slots] for slot in slots], 1)
    ahead = np.cos(np.angle(offsets)) * sees * (np.abs(offsets) > _NEAREST * game_round.game.body_width)
    scores = ahead[:, 0, 1] + ahead[:, 1, 0] + _OTHER_SEATS * ahead.max(2).sum(1)
    return int(segment.source_frames[np.argmax(scores.round(2) * states.alive.all(1))])


def opening(game_round: Round, model: WorldModel, config: SessionConfig) -> Replay:
    """Returns the start of a game. It depends only on the round, so a guest finds the same.

    Its players hold nothing in frame 0, and so do not coast away from their places.
    """
    config = dataclasses.replace(config, states="predicted", seconds=model.clock.block_seconds)
    replay, _ = replay_for_peers(game_round, model, config, start=best_moment(game_round, model.clock))
    ticks = replay.players.ticks
    buttons = np.concatenate([0 * ticks.buttons[:1], ticks.buttons[1:]])
    return dataclasses.replace(replay, players=replay.players.replace(ticks=ticks.replace(buttons=buttons)))
