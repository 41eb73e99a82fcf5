"""One peer of a networked session, which plays a recorded round's controls back."""

import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from wc_jax.api.model import WorldModel
from wc_jax.api.session import Step
from wc_jax.client.replay import Replay
from wc_jax.client.world import BlockOutput, Retrieved
from wc_jax.data.rounds import Round
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.net.peer import Peer, PeerOutput
from wc_jax.net.session_config import Keys, SessionConfig
from wc_jax.parallel.mesh import peer_mesh
from wc_jax.rollout import outputs
from wc_jax.rollout.inputs import replay_for_peers
from wc_jax.system.files import atomic_folder, write_json
from wc_jax.system.timing import CompileClock
from wc_jax.world.frames import stack


def play(peer: Peer, replay: Replay, blocks: int | None = None) -> Iterator[PeerOutput]:
    """Yields one version of each block, with the controls of `replay`."""
    return (peer.open(peer.wait(), inputs).commit() for inputs in replay.by_block(blocks))


def play_back(peer: Peer, autoencoder: Autoencoder, replay: Replay, *, blocks: int) -> Iterator[Step]:
    """Returns an iterator over frame 0 and then each block of one peer. It compiles first, so no block is late."""
    frames, first_decoder_state = autoencoder.decode(replay.first_latents)
    first = Step.at_frame_0(replay, frames)
    autoencoder.decode(replay.first_latents.repeat(replay.clock.block, 1), first_decoder_state)
    peer.warm_up()

    def steps() -> Iterator[Step]:
        yield first
        decoder_state = first_decoder_state
        for output in play(peer, replay, blocks):
            frames, decoder_state = autoencoder.decode(output.latents[None], decoder_state)
            block = BlockOutput(output.latents, output.players, Retrieved(*output.retrieved), output.restarts)
            yield first.followed_by(peer.client.spec.game, stack([block]), frames)

    return steps()


def write_peer_rollout(
    out: Path,
    model: WorldModel,
    game_round: Round,
    config: SessionConfig,
    *,
    slot: int,
    keys: Keys | None,
    listen: str | None,
    device: int,
) -> None:
    """Plays the session `config` as the peer in `slot`, and writes its view into the new folder `out`."""
    replay, blocks = replay_for_peers(game_round, model, config)
    players = len(replay.teams)
    replay = replay.only(slot)
    client, weights = model.client(players=players, states=config.states, scene=config.scene)
    config = dataclasses.replace(config, round=str(game_round.id))

    print(f"Compiling the client in slot {slot} ...", flush=True)
    compiling = CompileClock()
    mesh = peer_mesh(device, model.chips)
    jax.config.update("jax_default_device", mesh.devices[0])  # For decoding.
    peer = Peer(
        config, client, weights, replay, keys=keys, latent_space=model.bundle.autoencoder.fingerprint, mesh=mesh
    )
    times = []
    with peer.exchange.links.open(listen), atomic_folder(out) as draft:
        append_players = outputs.array_writer(
            draft / "players.npy", (1 + model.clock.block_frames * blocks, players, 6)
        )

        def noted(step: Step) -> Step:
            append_players(step.states.columns())
            times.append(time.perf_counter())
            return step

        steps = map(noted, play_back(peer, model.autoencoder, replay, blocks=blocks))
        counts = outputs.drive(outputs.write_clients(steps, [draft], model, blocks=blocks), blocks=blocks)
        gaps = np.diff(times[1:] if blocks > 1 else times)  # The first block waits for the peers.
        seconds = blocks * model.clock.block_seconds
        summary = {
            "slot": slot,
            "round": config.round,
            "mode": config.mode,
            "seconds": seconds,
            "compile_seconds": compiling.seconds,
            "longest_block_seconds": gaps.max(),
            "fps_per_client": model.clock.block_frames / gaps.mean(),
        }
        write_json(draft / "summary.json", summary | counts | peer.exchange.traffic(seconds))
    print(f"Wrote {out / 'video.mp4'}")
