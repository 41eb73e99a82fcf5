"""A game in the browser: its seats as peers in one process, and the server of the page that people play them in."""

import asyncio
import contextlib
import dataclasses
import itertools
import secrets
import signal
import socket
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from wc_jax.api.model import WorldModel
from wc_jax.client.replay import Replay
from wc_jax.data.rounds import Round
from wc_jax.errors import InputError
from wc_jax.evaluation.mosaic import team_colours
from wc_jax.net import session_config
from wc_jax.net.peer import Peer
from wc_jax.net.session_config import Invitation, Keys, Member, SessionConfig
from wc_jax.parallel.mesh import peer_mesh
from wc_jax.play.hands import key_map
from wc_jax.play.opening import opening, seat_order
from wc_jax.play.runner import PlayerRunner
from wc_jax.play.server import Server
from wc_jax.rollout import outputs
from wc_jax.system.files import read_json

_PLAYERS = 4
_BUSY = 0.8  # The fraction of a device's time that its clients' blocks may take.
_PORTS = range(8600, 8610)
_PEER_PORT = 8610


@dataclasses.dataclass(frozen=True)
class Hosting:
    """How a game is opened to guests. The fields are options of `wc-jax play`."""

    invite: Sequence[str]
    address: str | None
    listen: str | None

    def __post_init__(self) -> None:
        if taken := [file for file in self.guests if file.exists()]:
            raise InputError(f"--invite: {taken[0]} already exists; remove it, or name a new file")
        if self.listen and not self.address:
            raise InputError("--listen: needs --address, where guests reach this machine; pass both")
        for option, address in ("--address", self.address), ("--listen", self.listen):
            _in_a_row(option, address, 0)

    @property
    def guests(self) -> dict[Path, str | None]:
        """Each guest's invitation, and any address at which the others reach that guest."""
        return {Path(file).expanduser(): at or None for file, _, at in (text.partition("=") for text in self.invite)}

    def session(self, slots: list[int], **settings: Any) -> tuple[SessionConfig, dict[int, Keys]]:
        """Returns a session of `slots`, of which the guests get the last, and each slot's keys."""
        slots = sorted(slots)
        own = len(slots) - len(self.guests)
        places = _in_a_row("--address", self.address, own) or session_config.free_addresses(own)
        try:
            return session_config.with_new_keys(slots, [*places, *self.guests.values()], **settings)
        except ValueError as error:
            raise InputError(f"--invite: {error}; write FILE=HOST:PORT for all guests but one") from None

    def listening(self, own: Sequence[int]) -> dict[int, str]:
        """Returns where this machine's seats really listen, if that is not at their addresses."""
        return dict(zip(own, _in_a_row("--listen", self.listen, len(own)), strict=False))


def _in_a_row(option: str, address: str | None, count: int) -> list[str]:
    """Returns `count` addresses from HOST[:PORT] on, or none without an `address`."""
    if not address:
        return []
    try:
        host, port = session_config.split_address(address if ":" in address else f"{address}:{_PEER_PORT}")
    except ValueError as error:
        raise InputError(f"{option}: {error}; correct it") from None
    return [f"{host}:{port + n}" for n in range(count)]


def _turn_limits(model: WorldModel, replay: Replay) -> np.ndarray:
    """Returns the most degrees of pitch and yaw that a player may turn in a video frame.

    Whatever the game allows, a model has not learnt to look up or down if nobody in its rounds does.
    """
    game = model.game
    looks_up = replay.players.turns(game)[..., 0].any()
    return np.array([game.max_pitch_per_frame * looks_up, game.max_yaw_per_frame / model.bundle.yaw_gain])


def _runners(
    config: SessionConfig, keys: Mapping[int, Keys | None], model: WorldModel, replay: Replay, owners: Sequence[int]
) -> list[PlayerRunner]:
    """Returns a runner for each of `keys`, on this machine's devices in turn. Those on one device share its weights."""
    client, weights = model.client(players=len(replay.teams), scene=config.scene)
    firsts = range(0, jax.local_device_count() - model.chips + 1, model.chips)[: len(keys)]
    meshes = [peer_mesh(first, model.chips) for first in firsts]
    decoders = {mesh: jax.device_put(model.autoencoder, mesh.devices[-1]) for mesh in meshes}
    common: dict = {"latent_space": model.bundle.autoencoder.fingerprint, "owners": owners}
    limits = _turn_limits(model, replay)
    runners = []
    for slot, mesh in zip(keys, itertools.cycle(meshes)):
        start = replay.only(slot)
        peer = Peer(config, client, model.on_mesh(weights, mesh), start, keys=keys[slot], mesh=mesh, **common)
        runners.append(PlayerRunner(peer, decoders[mesh], start, turn_limits=limits, yaw_gain=model.bundle.yaw_gain))
    return runners


def _seats_in_real_time(model: WorldModel, replay: Replay, slots: list[int]) -> int:
    """Times one client, and returns how many this machine keeps in real time, with room for their refreshes."""
    alone = SessionConfig((Member(slots[0]),))
    seconds = _runners(alone, {slots[0]: None}, model, replay, slots)[0].warm_up()
    each = int(_BUSY * model.clock.block_seconds / seconds)
    if not each:
        print(f"A block of {model.clock.block_seconds:.2f} s takes {seconds:.2f} s here, so play will be slow.")
    return max(each, 1) * (jax.local_device_count() // model.chips)


def _world(model: WorldModel, game_round: Round, replay: Replay, *, slots: list[int], local: Collection[int]) -> dict:
    """Returns what the page needs before the first block: the frame rate and size, the keys, the seats and the map."""
    game = model.game
    plan = outputs.floor_plan(game_round, replay)
    centre, extent = plan.square(game)
    return {
        "game": secrets.token_hex(4),  # By which a page sees that the game has started again.
        "host": slots[0],
        "combat": game.combat and dataclasses.asdict(game.combat),
        "fps": game.fps,
        "walk": game.walk_buttons,
        "turnRates": (game.fps * _turn_limits(model, replay)).tolist(),
        "pitchLimit": game.pitch_limit,
        "depthRange": (game.body_width, game.far),
        "size": model.frame_size,
        "keys": key_map(game),
        "seats": [{"slot": slot, "local": slot in local} for slot in slots],
        "colours": [f"#{bytes(colour).hex()}" for colour in team_colours(game, replay.teams)],
        "walls": plan.walls.round().tolist(),
        "centre": centre.tolist(),
        "extent": extent,
        "tanHalfView": game.tan_half_fov,
    }


async def _serve(server: Server, runners: list[PlayerRunner], port: int, note: str, stop: threading.Event) -> None:
    loop = asyncio.get_running_loop()
    async with server.listening(port) as link:
        print(f"Play at {link}{note}", flush=True)
        with ThreadPoolExecutor(len(runners)) as threads:
            running = [loop.run_in_executor(threads, runner.run, stop, server.show) for runner in runners]
            try:
                await asyncio.gather(*running)
            finally:
                stop.set()


def _usual_port(host: str) -> int:
    """Returns the first free port from 8600 on, so that a game that starts again has the same. With 0, any will do."""
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server((host, port)):
            return port
    return 0


def _stop_on_signals() -> threading.Event:
    """Returns an event that is set when the process is told to end or loses its terminal, so that it can tidy up."""
    stop = threading.Event()
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under `nohup`.
            signal.signal(number, lambda *_: stop.set())
    return stop


def play(
    load: Callable[..., tuple[WorldModel, Round]],
    hosting: Hosting,
    *,
    round: str | None,
    players: int | None,
    host: str,
    port: int | None,
    join: Path | None,
    seed: int,
) -> None:
    """Serves a game until it is interrupted. The options are those of `wc-jax play`.

    `load` takes a `round` and a number of `clients`, which an invitation may fix, and returns the model and the round.
    """
    guests = hosting.guests
    if join and (guests or hosting.address or players or round):
        raise InputError("--join: the invitation fixes the seats and the round; leave out the options for those")
    invitation = read_json(join, Invitation, session_config.FORMAT) if join else None
    if invitation:
        model, game_round = load(round=invitation.session.round, clients=1)
        slots = invitation.session.slots
    else:
        model, game_round = load(round=round, clients=max((players or 1) - len(guests), 1))
        slots = seat_order(game_round)[: players or _PLAYERS]
        if players and players > len(slots):  # The added ones start where the recorded ones do.
            slots = list(range(players))
        if len(slots) <= len(guests):
            raise InputError(f"--invite: {len(slots)} seats leave none for this machine; raise --players")
    config, keys = (invitation.session, {invitation.slot: invitation.keys}) if invitation else hosting.session(slots)
    replay = opening(game_round, model, config)
    print("Compiling; the first time, this takes a minute ...", flush=True)
    if not invitation:
        seats = players or len(guests) + _seats_in_real_time(model, replay, slots)
        config, keys = hosting.session(slots[:seats], round=round, seed=seed)
    away = dict(zip(guests, config.slots[len(config.slots) - len(guests) :], strict=True))

    live = dataclasses.replace(config, round=str(game_round.id), mode="latest", states="predicted")
    own = {slot: keys[slot] for slot in keys if slot not in away.values()}
    runners = _runners(live, own, model, replay, slots)
    server = Server(runners, _world(model, game_round, replay, slots=config.slots, local=own), host)
    listening = hosting.listening(list(own))
    stop = _stop_on_signals()
    with contextlib.ExitStack() as stack:
        for runner in runners:
            stack.enter_context(runner.peer.exchange.links.open(listening.get(runner.slot), nearby=listening))
        for file, slot in away.items():
            session_config.write_secret(file, Invitation(config, keys[slot]))
            stack.callback(file.unlink, missing_ok=True)  # Its keys end with this game.
            print(f"Give {file} to one person, who takes seat {slot} with `wc-jax play --join {file.name}`.")
        for runner in runners:
            runner.warm_up()
        note = "\nGuests must be on this machine; --address lets others in." if guests and not hosting.address else ""
        asyncio.run(_serve(server, runners, _usual_port(host) if port is None else port, note, stop))
