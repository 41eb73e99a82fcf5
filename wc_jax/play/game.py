"""A game in the browser: its seats as peers in one process, and the server of the page that people play them in."""

import asyncio
import contextlib
import dataclasses
import itertools
import math
import signal
import socket
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from wc_jax.api.model import WorldModel
from wc_jax.client.replay import Replay
from wc_jax.data.rounds import Round
from wc_jax.errors import InputError
from wc_jax.evaluation.mosaic import team_colours
from wc_jax.files import read_json
from wc_jax.net import session_config
from wc_jax.net.peer import Peer
from wc_jax.net.session_config import Invitation, Keys, SessionConfig
from wc_jax.play.controllers import key_map
from wc_jax.play.runner import PlayerRunner
from wc_jax.play.server import Server
from wc_jax.rollout import outputs
from wc_jax.rollout.inputs import replay_for_peers

_PLAYERS = 4
_PORT = 8600
_PEER_PORT = 8610


def _hosted(
    slots: list[int], guests: list[str | None], address: str | None, **settings: Any
) -> tuple[SessionConfig, dict[int, Keys]]:
    """Returns a session that this machine hosts, and each slot's keys.

    The `guests` get the last seats. The others listen at `address` and the ports after it, or else on loopback.
    """
    if (own := len(slots) - len(guests)) < 1:
        raise InputError(f"--invite: {len(slots)} seats leave none for this machine; raise --players")
    try:
        if address:
            host, port = session_config.split_address(address if ":" in address else f"{address}:{_PEER_PORT}")
        places = [f"{host}:{port + n}" for n in range(own)] if address else session_config.free_addresses(own)
        return session_config.with_new_keys(slots, [*places, *guests], **settings)
    except ValueError as error:
        raise InputError(f"--address or --invite: {error}; write FILE=HOST:PORT for all guests but one") from None


def _runners(config: SessionConfig, keys: dict[int, Keys], model: WorldModel, replay: Replay) -> list[PlayerRunner]:
    """Returns a runner for each of `keys`, on this machine's devices in turn. Those on one device share its weights."""
    client, weights = model.client(players=len(replay.teams), scene=config.scene)
    autoencoder = model.bundle.autoencoder
    copies = {device: jax.device_put((weights, autoencoder), device) for device in jax.local_devices()[: len(keys)]}
    runners = []
    for slot, device in zip(keys, itertools.cycle(copies)):
        own_weights, own_autoencoder = copies[device]
        start = replay.only(slot)
        with jax.default_device(device):
            peer = Peer(config, client, own_weights, start, keys=keys[slot], latent_space=autoencoder.fingerprint)
            runners.append(PlayerRunner(peer, own_autoencoder, start, device=device))
    return runners


def _world(model: WorldModel, game_round: Round, replay: Replay, *, slots: list[int], local: Collection[int]) -> dict:
    """Returns what the page needs before the first block: the frame rate and size, the keys, the seats and the map."""
    game = model.game
    plan = outputs.floor_plan(game_round, replay)
    centre, extent = plan.square(game)
    return {
        "fps": game.fps,
        "blockFrames": model.clock.block_frames,
        "blockLatents": model.clock.block,
        "size": model.frame_size,
        "keys": key_map(game),
        "seats": [{"slot": slot, "local": slot in local} for slot in slots],
        "colours": [f"#{bytes(colour).hex()}" for colour in team_colours(game, replay.teams)],
        "walls": plan.walls.round().tolist(),
        "centre": centre.tolist(),
        "extent": extent,
        "halfView": math.atan(game.tan_h),
    }


async def _serve(server: Server, runners: list[PlayerRunner], port: int, note: str) -> None:
    stop = threading.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    async with server.listening(port) as link:
        print(f"Play at {link}{note}", flush=True)
        with ThreadPoolExecutor(len(runners)) as threads:
            running = [loop.run_in_executor(threads, runner.run, stop, server.show) for runner in runners]
            try:
                await asyncio.gather(*running)
            finally:
                stop.set()


def _usual_port(host: str) -> int:
    """Returns port 8600 if it is free, and else 0, so that the system picks one."""
    with contextlib.suppress(OSError), socket.create_server((host, _PORT)):
        return _PORT
    return 0


def play(
    load: Callable[..., tuple[WorldModel, Round]],
    *,
    round: str | None,
    players: int | None,
    host: str,
    port: int | None,
    invite: Sequence[str],
    address: str | None,
    join: Path | None,
    seed: int,
) -> None:
    """Serves a game until it is interrupted. The options are those of `wc-jax play`.

    `load` takes a `round` and a number of `clients`, which an invitation may fix, and returns the model and the round.
    """
    if join and (invite or address or players or round):
        raise InputError("--join: the invitation fixes the seats and the round; leave out the options for those")
    invitation = read_json(join, Invitation, session_config.FORMAT) if join else None
    guests = {Path(file).expanduser(): at or None for file, _, at in (text.partition("=") for text in invite)}
    if taken := [file for file in guests if file.exists()]:
        raise InputError(f"--invite: {taken[0]} already exists; remove it, or name a new file")
    if invitation:
        model, game_round = load(round=invitation.session.round, clients=1)
        config = invitation.session
        keys = {invitation.slot: invitation.keys}
    else:
        model, game_round = load(round=round, clients=max((players or _PLAYERS) - len(guests), 1))
        slots = list(game_round.views)[: players or _PLAYERS]
        if players and players > len(slots):  # The added ones start where the recorded ones do.
            slots = list(range(players))
        config, keys = _hosted(slots, list(guests.values()), address, round=round, seed=seed)
    away = dict(zip(guests, config.slots[len(config.slots) - len(guests) :], strict=True))

    live = dataclasses.replace(config, round=str(game_round.id), mode="latest", states="predicted")
    replay, _ = replay_for_peers(game_round, model, live)
    print("Compiling; the first time, this takes a minute ...", flush=True)
    own = {slot: keys[slot] for slot in keys if slot not in away.values()}
    runners = _runners(live, own, model, replay)
    server = Server(runners, _world(model, game_round, replay, slots=config.slots, local=own), host)
    with contextlib.ExitStack() as stack:
        for runner in runners:
            stack.enter_context(runner.peer.links.open())
        for file, slot in away.items():
            session_config.write_secret(file, Invitation(config, keys[slot]))
            stack.callback(file.unlink, missing_ok=True)  # Its keys end with this game.
            print(f"Give {file} to one person, who takes seat {slot} with `wc-jax play --join {file.name}`.")
        for runner in runners:
            runner.warm_up()
        note = "\nGuests must be on this machine; --address lets others in." if guests and not address else ""
        asyncio.run(_serve(server, runners, _usual_port(host) if port is None else port, note))
