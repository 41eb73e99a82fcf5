"""`wc-jax client`, one peer of a session that replays a round's controls; and `wc-jax keys`."""

import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from data_pipeline.rounds import Round
from wc_jax.bench.timing import Compiling
from wc_jax.cli import outputs
from wc_jax.cli.models import control_source, open_program, open_round, with_steps
from wc_jax.client.replay import Generated, Replay, video_states
from wc_jax.errors import InputError
from wc_jax.files import read_json, require_new, staged_folder, write_json
from wc_jax.game import BLOCK, video_frames
from wc_jax.models.autoencoder import Autoencoder
from wc_jax.net import roster as rosters
from wc_jax.net.peer import Peer
from wc_jax.net.roster import Keys, Roster
from wc_jax.parallel import devices
from wc_jax.weights import bundle
from wc_jax.weights.bundle import Bundle
from wc_jax.world.bank import NOTHING
from wc_jax.world.frames import take


def session_source(played: Round, model: Bundle, roster: Roster) -> tuple[Replay, int]:
    """With a client for every slot of the session, and its length in blocks."""
    crowd = None if set(roster.slots) <= played.views.keys() else 1 + max(roster.slots)
    replay, blocks = control_source(played, model, crowd, roster.seconds, 0, roster.states)
    if missing := set(roster.slots) - set(replay.seats.slot.tolist()):
        raise InputError(f"round {played.id} has no view in slot {min(missing)}; use the slots {list(played.views)}")
    return replay, blocks


def replayed(peer: Peer, autoencoder: Autoencoder, source: Replay, blocks: int) -> Iterator[Generated]:
    """Yields frame 0, then block after block. It compiles at once, so that no block is late for that."""
    game, (video, decoder) = peer.program.spec.game, autoencoder.decode(source.first_latents)
    autoencoder.decode(source.first_latents.repeat(BLOCK, 1), decoder)
    peer.warm_up()

    def played(decoder: object) -> Iterator[Generated]:
        states = video_states(game, take(source.players, slice(1)))[-1:]
        yield Generated(source.first_latents, np.asarray(video), states, np.full((1, 2), NOTHING), np.zeros(1, int))
        for made in peer.play(source.feeds(blocks)):
            pictures, decoder = autoencoder.decode(made.latents[None], decoder)
            states, retrieved = video_states(game, made.players), np.array([made.retrieved])
            yield Generated(made.latents[None], np.asarray(pictures), states, retrieved, np.array([made.restarts]))

    return played(decoder)


def client(
    session: Path,
    slot: int,
    out: Path,
    key: Path | None = None,
    listen: str | None = None,
    model: str = bundle.DEFAULT,
    data: str | None = None,
    state_model: str | None = None,
    autoencoder: str | None = None,
    device: int = 0,
    fp8: bool = False,
    steps: int | None = None,
) -> None:
    devices.share_gpus()
    require_new(out)
    roster = read_json(session, Roster, rosters.FORMAT)
    if slot not in roster.slots:
        raise InputError(f"--slot: {session} lists only the slots {roster.slots}; name one of them")
    if device >= jax.local_device_count():
        raise InputError(f"--device: there are {jax.local_device_count()}, which count from 0; name one of them")
    jax.config.update("jax_default_device", jax.local_devices()[device])
    secret = rosters.read_keys(key, roster, slot)
    _, found, state_model, played, *_ = open_round(model, data, roster.round, 1, autoencoder, state_model)
    found = with_steps(found, steps)
    roster, (replay, blocks) = dataclasses.replace(roster, round=str(played.id)), session_source(played, found, roster)
    players = replay.seats.teams.shape[1]
    source = replay.only(slot)
    program, weights = open_program(found, state_model, roster.states, roster.scene, players=players, fp8=fp8)

    print(f"Compiling the client in slot {slot} ...", flush=True)
    compiling, frames = Compiling(), video_frames(1 + BLOCK * blocks)
    peer, stamps = Peer(roster, secret, program, weights, found.autoencoder.fingerprint, source), []
    with (
        peer.links.open(listen),
        staged_folder(out) as draft,
        outputs.array_writer(draft / "players.npy", (frames, players, 6)) as append,
    ):

        def noted(block: Generated) -> Generated:
            append(block.states)
            stamps.append(time.perf_counter())
            return block

        made = map(noted, replayed(peer, found.autoencoder.on_device(), source, blocks))
        counts = outputs.tally(source.seats.slot, blocks, outputs.with_clients({slot: draft}, found, blocks, made))
        gaps, seconds = np.diff(stamps[blocks > 1 :]), blocks * played.game.block_seconds  # The first waits for peers.
        summary = {"slot": slot, "round": roster.round, "mode": roster.mode, "seconds": seconds}
        summary |= {"compile_seconds": compiling.seconds, "longest_block_seconds": gaps.max()}
        summary |= {"fps_per_client": (frames - 1) / blocks / gaps.mean()}
        write_json(draft / "summary.json", summary | counts | peer.traffic(seconds))
    print(f"Wrote {out / 'video.mp4'}")


def keys(out: Path) -> None:
    pair = Keys.new()
    rosters.write_secret(out, pair)
    print(f"Wrote {out}; keep it to yourself. This is its public key, for the session file:\n{pair.public}")
