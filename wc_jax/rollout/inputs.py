"""Chooses how much of a recorded round a session plays, and with which clients."""

from wc_jax.api.model import WorldModel
from wc_jax.client.replay import Replay
from wc_jax.data import published
from wc_jax.data.rounds import Round
from wc_jax.errors import InputError
from wc_jax.net.session_config import SessionConfig


def replay_of(
    game_round: Round, model: WorldModel, *, clients: int | None, seconds: float | None, states: str, start: int = 0
) -> tuple[Replay, int]:
    """Returns the inputs of that many `clients`, and the number of blocks that they play.

    By default every view of the round has a client, and plays the round's usual length. With predicted `states` there
    may be more clients and more seconds than were recorded. They begin at the source frame `start`.
    """
    clock = model.clock
    slots = list(game_round.views)[:clients]
    skipped = -(-start // (clock.video_per_latent * model.game.frame_stride))
    available = min((game_round.latent_frames(slot, clock) - 1 - skipped for slot in slots), default=0) // clock.block
    usual = published.usual_seconds(game_round.root.name)
    blocks = clock.blocks(seconds) if seconds else min(clock.blocks(usual), available)
    is_crowd = len(slots) < (clients or 0)
    if not available:
        raise InputError(f"--round: {game_round.id} has no view as long as a block; name another")
    if states == "recorded" and is_crowd:
        raise InputError(
            f"--clients: round {game_round.id} has {len(slots)} players; ask for fewer, or predict the states"
        )
    if states == "recorded" and blocks > available:
        limit = int(10 * available * clock.block_seconds) / 10
        raise InputError(f"--seconds: round {game_round.id} lasts {limit} s; ask for less, or predict the states")
    segment = game_round.segment(start, 1 + clock.block * (available if is_crowd else min(blocks, available)), clock)
    replay = game_round.replay(slots, segment, game_round.first_latents(slots, model.autoencoder, start))
    return replay.crowded(clients) if clients and is_crowd else replay, blocks


def replay_for_peers(
    game_round: Round, model: WorldModel, config: SessionConfig, *, start: int = 0
) -> tuple[Replay, int]:
    """Returns `replay_of` with a client for every slot of a networked session."""
    clients = None if set(config.slots) <= game_round.views.keys() else 1 + max(config.slots)
    replay, blocks = replay_of(
        game_round, model, clients=clients, seconds=config.seconds, states=config.states, start=start
    )
    if missing := set(config.slots) - set(replay.infos.slot.tolist()):
        raise InputError(
            f"round {game_round.id} has no view in slot {min(missing)}; use the slots {list(game_round.views)}"
        )
    return replay, blocks
