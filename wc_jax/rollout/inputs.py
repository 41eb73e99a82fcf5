"""Chooses how much of a recorded round a session plays, and with which clients."""

from wc_jax.client.replay import Replay
from wc_jax.data import published
from wc_jax.data.rounds import Round
from wc_jax.errors import InputError
from wc_jax.game import BLOCK
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.net.session_config import SessionConfig


def replay_of(
    game_round: Round, autoencoder: Autoencoder, *, clients: int | None, seconds: float | None, states: str
) -> tuple[Replay, int]:
    """Returns the inputs of that many `clients`, and the number of blocks that they play.

    By default every view of the round has a client, and plays the round's usual length. With predicted `states` there
    may be more clients and more seconds than were recorded.
    """
    game = game_round.game
    slots = list(game_round.views)[:clients]
    available = min(map(game_round.latent_frames, slots), default=0) // BLOCK
    usual = published.usual_size(game_round.root.name).seconds
    blocks = game.blocks(seconds) if seconds else min(game.blocks(usual), available)
    is_crowd = len(slots) < (clients or 0)
    if not available:
        raise InputError(f"--round: {game_round.id} has no view as long as a block; name another")
    if states == "recorded" and is_crowd:
        raise InputError(
            f"--clients: round {game_round.id} has {len(slots)} players; ask for fewer, or predict the states"
        )
    if states == "recorded" and blocks > available:
        limit = int(10 * available * game.block_seconds) / 10
        raise InputError(f"--seconds: round {game_round.id} lasts {limit} s; ask for less, or predict the states")
    segment = game_round.segment(0, 1 + BLOCK * (available if is_crowd else min(blocks, available)))
    replay = game_round.replay(slots, segment, game_round.first_latents(slots, autoencoder))
    return replay.crowded(clients) if clients and is_crowd else replay, blocks


def replay_for_peers(game_round: Round, autoencoder: Autoencoder, config: SessionConfig) -> tuple[Replay, int]:
    """Returns `replay_of` with a client for every slot of a networked session."""
    clients = None if set(config.slots) <= game_round.views.keys() else 1 + max(config.slots)
    replay, blocks = replay_of(game_round, autoencoder, clients=clients, seconds=config.seconds, states=config.states)
    if missing := set(config.slots) - set(replay.infos.slot.tolist()):
        raise InputError(
            f"round {game_round.id} has no view in slot {min(missing)}; use the slots {list(game_round.views)}"
        )
    return replay, blocks
