"""`wc-jax play`: seats as peers in one process, and the page that people play them in."""

import asyncio
import contextlib
import dataclasses
import itertools
import math
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from wc_jax.cli import outputs
from wc_jax.cli.client import session_source
from wc_jax.cli.models import open_program, open_round, with_steps
from wc_jax.client.program import Program, Weights
from wc_jax.client.replay import Replay
from wc_jax.errors import InputError
from wc_jax.evaluation.mosaic import FloorPlan, team_colours
from wc_jax.files import read_json
from wc_jax.game import Game
from wc_jax.models.autoencoder import Autoencoder
from wc_jax.net import roster as rosters
from wc_jax.net.peer import Peer
from wc_jax.net.roster import Invitation, Keys, Roster
from wc_jax.parallel import devices
from wc_jax.play.pilots import key_map
from wc_jax.play.seat import Seat
from wc_jax.play.server import Server
from wc_jax.weights import bundle

_PLAYERS, _PORT, _PEER_PORT = 4, 8600, 8610


def _hosted(
    slots: list[int], guests: list[str | None], address: str | None, **settings: Any
) -> tuple[Roster, dict[int, Keys]]:
    """The guests get the last seats. The others listen at `address` and the ports after it."""
    if (own := len(slots) - len(guests)) < 1:
        raise InputError(f"--invite: {len(slots)} seats leave none for this machine; raise --players")
    try:
        if address:
            host, port = rosters.split_address(address if ":" in address else f"{address}:{_PEER_PORT}")
        places = [f"{host}:{port + n}" for n in range(own)] if address else rosters.free_addresses(own)
        return rosters.with_new_keys(slots, [*places, *guests], **settings)
    except ValueError as error:
        raise InputError(f"--address or --invite: {error}; write FILE=HOST:PORT for all guests but one") from None


def _seats(
    roster: Roster, keys: dict[int, Keys], program: Program, weights: Weights, autoencoder: Autoencoder, replay: Replay
) -> list[Seat]:
    """Returns a seat for each of `keys`, on this machine's devices in turn. Seats on one device share its weights."""
    copies = {device: jax.device_put((weights, autoencoder), device) for device in jax.local_devices()[: len(keys)]}
    seats = []
    for slot, device in zip(keys, itertools.cycle(copies)):
        own_weights, own_autoencoder = copies[device]
        source = replay.only(slot)
        with jax.default_device(device):
            peer = Peer(roster, keys[slot], program, own_weights, autoencoder.fingerprint, source)
            seats.append(Seat(peer, own_autoencoder, source, device))
    return seats


def _world(game: Game, roster: Roster, seats: list[Seat], teams: Any, size: tuple[int, int], plan: FloorPlan) -> dict:
    centre, extent = plan.square(game)
    return {
        "fps": game.fps,
        "size": size,
        "keys": key_map(game),
        "seats": [{"slot": slot, "local": any(seat.slot == slot for seat in seats)} for slot in roster.slots],
        "colours": [f"#{bytes(colour).hex()}" for colour in team_colours(game, teams)],
        "walls": plan.walls.round().tolist(),
        "centre": centre.tolist(),
        "extent": extent,
        "halfView": math.atan(game.tan_h),
    }


async def _serve(server: Server, seats: list[Seat], port: int, note: str) -> None:
    stop, loop = threading.Event(), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    async with server.listening(port) as link:
        print(f"Play at {link}{note}", flush=True)
        with ThreadPoolExecutor(len(seats)) as threads:
            running = [loop.run_in_executor(threads, seat.run, stop, server.show) for seat in seats]
            try:
                await asyncio.gather(*running)
            finally:
                stop.set()


def _usual_port(host: str) -> int:
    """Or 0, for any, if that is taken."""
    with contextlib.suppress(OSError), socket.create_server((host, _PORT)):
        return _PORT
    return 0


def play(
    model: str = bundle.DEFAULT,
    data: str | None = None,
    round: str | None = None,
    state_model: str | None = None,
    autoencoder: str | None = None,
    players: int | None = None,
    host: str = "127.0.0.1",
    port: int | None = None,
    invite: list[str] | None = None,
    address: str | None = None,
    join: Path | None = None,
    seed: int = 0,
    fp8: bool = False,
    steps: int | None = None,
) -> None:
    devices.share_gpus()
    if join and (invite or address or players or round):
        raise InputError("--join: the invitation fixes the seats and the round; leave out the options for those")
    invitation = read_json(join, Invitation, rosters.FORMAT) if join else None
    guests = {Path(file).expanduser(): at or None for file, _, at in (text.partition("=") for text in invite or [])}
    if taken := [file for file in guests if file.exists()]:
        raise InputError(f"--invite: {taken[0]} already exists; remove it, or name a new file")
    round = invitation.session.round if invitation else round
    count = 1 if invitation else (players or _PLAYERS) - len(guests)
    _, found, state_model, played, *_ = open_round(model, data, round, max(count, 1), autoencoder, state_model)
    found = with_steps(found, steps)
    if invitation:
        roster, keys = invitation.session, {invitation.slot: invitation.keys}
    else:
        added = (players or 0) > len(played.views)  # They start where the recorded ones do.
        slots = range(players or 0) if added else list(played.views)[: players or _PLAYERS]
        roster, keys = _hosted(list(slots), list(guests.values()), address, round=round, seed=seed)
    away = dict(zip(guests, roster.slots[len(roster.slots) - len(guests) :], strict=True))

    named = dataclasses.replace(roster, round=str(played.id), mode="latest", states="predicted")
    replay, _ = session_source(played, found, named)
    teams = replay.seats.teams[0]
    program, weights = open_program(found, state_model, "predicted", roster.scene, players=len(teams), fp8=fp8)
    print("Compiling; the first time, this takes a minute ...", flush=True)
    own = {slot: keys[slot] for slot in keys if slot not in away.values()}
    seats = _seats(named, own, program, weights, found.autoencoder, replay)
    size = found.autoencoder.config.size
    world = _world(program.spec.game, roster, seats, teams, size, outputs.floor_plan(played, replay))
    with contextlib.ExitStack() as stack:
        for seat in seats:
            stack.enter_context(seat.peer.links.open())
        for file, slot in away.items():
            rosters.write_secret(file, Invitation(roster, keys[slot]))
            stack.callback(file.unlink, missing_ok=True)  # Its keys end with this game.
            print(f"Give {file} to one person, who takes seat {slot} with `wc-jax play --join {file.name}`.")
        for seat in seats:
            seat.warm_up()
        note = "\nGuests must be on this machine; --address lets others in." * bool(guests and not address)
        asyncio.run(_serve(Server(seats, world, host), seats, _usual_port(host) if port is None else port, note))
