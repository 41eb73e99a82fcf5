"""The wire format: a header, then arrays whose shapes and ranges the model fixes. Nothing else is ever parsed."""

import dataclasses
import enum
import hashlib
import math
import struct
from typing import Any, NamedTuple

import numpy as np

from wc_jax.client.client import Client
from wc_jax.client.window import MemoryBlock
from wc_jax.game import TURN_UNIT
from wc_jax.world.bank import NOTHING
from wc_jax.world.controls import Controls, ObserverSignals
from wc_jax.world.players import PlayerState, TickInput
from wc_jax.world.table import PlayerTable
from wc_jax.world.tally import Tally

VERSION = 3
MAX_BLOCK = (1 << 22) - 1  # Weeks of play. The bank keeps 8 bits beside a block's number.
_HEADER = struct.Struct("<2sBBB8sQQI")  # Mark, version, kind, slot, world, epoch, sequence, block.
_MARK = b"wc"
_NAME_BYTES = 32
_DIGEST_BYTES = 8
_WORLD_SIZE = 1e6  # u

Payload = dict[str, Any]


class Kind(enum.IntEnum):
    """The kinds of message."""

    HELLO = 0  # Names the game, the autoencoder and the clock, and measures the round trip.
    PLAYER_STATE = 1  # A player's states and controls for a block, before it is generated.
    BANK_UPDATE = 2  # The block's cameras and depth, and the entries that are held.
    FETCH = 3  # Asks for the block of a bank entry.
    BLOCK = 4  # The answer: latents, and what their player did.
    GONE = 5  # The answer if that entry is no longer held.
    TALLY = 6  # A player's hits, wounds and deaths up to the end of a block.


class Message(NamedTuple):
    """A decoded message from the peer in `slot`, about the block with the number `block`."""

    kind: Kind
    slot: int
    epoch: int  # Drawn at random when the sender starts, so one that comes back has another.
    sequence: int
    block: int
    payload: Payload


class Refused(Exception):
    """The error that drops a message. It is counted under `reason`, and `remark` explains it to the user."""

    def __init__(self, reason: str, remark: str = "") -> None:
        self.reason = reason
        self.remark = remark


class _Field(NamedTuple):
    """The dtype, the shape and the allowed range of one array in a payload."""

    dtype: str
    shape: tuple[int, ...]
    low: float
    high: float

    @property
    def size(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def _digest(value: object) -> bytes:
    return hashlib.sha256(repr(value).encode()).digest()[:_DIGEST_BYTES]


def _layouts(client: Client) -> dict[Kind, dict[str, _Field]]:
    """Returns the fields of each kind of message that `client` uses, in their order on the wire."""
    game = client.spec.game
    clock = client.spec.clock
    place = (-_WORLD_SIZE, _WORLD_SIZE)
    video = (clock.block, clock.video_per_latent)
    ticks = (clock.block, clock.video_per_latent * game.substeps)
    buttons = len(game.buttons)
    cameras = _Field("<f4", (clock.block, 4, 4), *place)
    weapons = (0, len(game.weapons) - 1)
    player = {
        "states": _Field("<f4", (clock.block, 6), *place),
        "path": _Field("<f4", (*video, 3), *place),
        "path_alive": _Field("u1", video, 0, 1),
        "weapons": _Field("<u2", (clock.block,), *weapons),
        "tick_buttons": _Field("u1", (*ticks, buttons), 0, 1),
        "tick_valid": _Field("u1", ticks, 0, 1),
        "tick_turns": _Field("<f4", (*ticks, 2), -360 / TURN_UNIT, 360 / TURN_UNIT),
    }
    hello = {name: _Field("u1", (_DIGEST_BYTES,), 0, 255) for name in ("game", "autoencoder")}
    hello |= {"name": _Field("u1", (_NAME_BYTES,), 0, 255), "times": _Field("<f8", (2,), 0, 1e12)}
    hello |= {"clock": _Field("u1", (2,), 0, 255)}
    layouts = {Kind.HELLO: hello, Kind.PLAYER_STATE: player}
    if client.fights:
        shapes = {name: np.shape(value) for name, value in tally_payload(Tally.blank(game.players)).items()}
        layouts[Kind.TALLY] = {name: _Field("<i4", shape, 0, MAX_BLOCK) for name, shape in shapes.items()}
    if client.state_spec is None or not client.shares_scene:
        return layouts
    half = float(np.finfo(np.float16).max)
    update = {
        "entry": _Field("<i4", (), NOTHING, MAX_BLOCK),
        "cameras": cameras,
        "depth": _Field("<f2", (clock.block, *client.state_spec.depth_grid), 0, min(game.far, half)),
        "held": _Field("<i4", (client.spec.sampling.bank + 1,), NOTHING, MAX_BLOCK),
    }
    block = {
        "latents": _Field("<f2", (clock.block, *client.spec.latent_shape), -half, half),
        "buttons": _Field("u1", (*video, buttons), 0, 1),
        "turns": _Field("<f4", (*video, 2), -8, 8),
        "weapon": _Field("<u2", video, *weapons),
        "signals": _Field("u1", (clock.block, 5), 0, 2),
        "tan_half_fov": _Field("<f4", (clock.block, 2), 1e-3, 1e3),
        "cameras": cameras,
    }
    return layouts | {Kind.BANK_UPDATE: update, Kind.FETCH: {}, Kind.BLOCK: block | player, Kind.GONE: {}}


class MessageCodec:
    """The encoder and decoder of one world's messages.

    A world is a game, the `autoencoder`'s fingerprint, the model's sizes and any other `settings` that must agree.
    Every header has a digest of these.
    """

    def __init__(self, client: Client, autoencoder: str, settings: object = None) -> None:
        self.game = client.spec.game
        self.clock = client.spec.clock
        self.layouts = _layouts(client)
        self._sizes = {kind: sum(f.size for f in fields.values()) for kind, fields in self.layouts.items()}
        self.largest = _HEADER.size + max(self._sizes.values())
        self._names = {
            "game": _digest(dataclasses.asdict(self.game)),
            "autoencoder": bytes.fromhex(autoencoder)[:_DIGEST_BYTES],
            "name": self.game.name.encode()[:_NAME_BYTES].ljust(_NAME_BYTES),
            "clock": bytes([self.clock.video_per_latent, self.clock.block]),
        }
        self._world = _digest((self._names, self.layouts, settings))

    def hello(self, sent: float, echo: float = 0.0) -> Payload:
        """Returns a greeting with the time `sent`. An answer has the time of the greeting it answers as `echo`."""
        return {key: np.frombuffer(value, np.uint8) for key, value in self._names.items()} | {
            "times": np.array([sent, echo])
        }

    def blank(self, kind: Kind) -> Payload:
        """Returns a payload of zeros, or of the nearest value that a field allows."""
        return {name: np.full(f.shape, np.clip(0, f.low, f.high), f.dtype) for name, f in self.layouts[kind].items()}

    def encode(self, message: Message) -> bytes:
        """Returns a message's bytes, with its arrays cast to the wire's dtypes."""
        kind, slot, *numbers, payload = message
        arrays = (
            np.asarray(payload[name], f.dtype).reshape(f.shape).tobytes() for name, f in self.layouts[kind].items()
        )
        return b"".join([_HEADER.pack(_MARK, VERSION, kind, slot, self._world, *numbers), *arrays])

    def decode(self, data: bytes) -> Message:
        """Parses and checks untrusted bytes. It raises `Refused` for any bad message, and no other error."""
        if len(data) > self.largest:
            raise Refused("oversized")
        if len(data) < _HEADER.size or not data.startswith(_MARK):
            raise Refused("malformed")
        _, version, kind, slot, world, epoch, sequence, block = _HEADER.unpack_from(data)
        if version != VERSION:
            raise Refused("other_version", f"speaks version {version}, not {VERSION}; use the same release")
        if world != self._world and kind != Kind.HELLO:
            raise Refused("other_world")
        if self._sizes.get(kind) != len(data) - _HEADER.size or block > MAX_BLOCK:
            raise Refused("malformed")
        payload = {}
        offset = _HEADER.size
        for name, f in self.layouts[kind].items():
            payload[name] = np.frombuffer(data, f.dtype, math.prod(f.shape), offset).reshape(f.shape)
            offset = offset + f.size
            if not (
                np.isfinite(payload[name]).all()
                and f.low <= float(payload[name].min()) <= float(payload[name].max()) <= f.high
            ):
                raise Refused("malformed", f"sent {name} that are out of range")
        if world != self._world:
            raise Refused("other_world", self._difference(payload))
        if kind == Kind.BANK_UPDATE and (payload["entry"] not in (NOTHING, block) or payload["held"].max() > block):
            raise Refused("malformed")
        if "cameras" in payload and np.abs(payload["cameras"][:, :3, :3]).max() > 1.001:
            raise Refused("malformed")
        if "path" in payload and not self._possible(PlayerState.from_columns(payload["states"]), payload["path"]):
            raise Refused("too_fast", "moved faster than the game allows")
        return Message(Kind(kind), slot, epoch, sequence, block, payload)

    def _possible(self, states: PlayerState, path: np.ndarray) -> bool:
        """Returns whether the states lie on the path, and no step of a living player on it is too long."""
        alive = np.repeat(states.alive, self.clock.video_per_latent)
        steps = np.linalg.norm(np.diff(path.reshape(-1, 3)[:, :2], axis=0), axis=-1)[alive[1:] & alive[:-1]]
        return bool((states.position == path[:, -1]).all() and (steps <= self.game.speed_limit / self.game.fps).all())

    def _difference(self, hello: Payload) -> str:
        """Explains how the world of the peer who sent `hello` differs from this one."""
        name = hello["name"].tobytes().decode(errors="replace").strip()
        if hello["game"].tobytes() != self._names["game"]:
            if name == self.game.name:
                return f"plays {name!r} with other settings; use the same model and game.json"
            return f"plays the game {name!r}, which is not this {self.game.name!r}; use a model of the same game"
        if (theirs := hello["autoencoder"].tobytes()) != (ours := self._names["autoencoder"]):
            return f"has the autoencoder {theirs.hex()}, not {ours.hex()}; use a model with the same one"
        if hello["clock"].tobytes() != self._names["clock"]:
            return f"has blocks of {hello['clock'][1]} latent frames, not {self.clock.block}; use the same model"
        return "has other model sizes or session settings; use the same model and session file"


def player_payload(own: PlayerTable) -> Payload:
    """Returns one player's rows of the player table for a block, as a payload."""
    return {
        "states": own.states.columns(),
        "path": own.path,
        "path_alive": own.path_alive,
        "weapons": own.weapons,
        "tick_buttons": own.ticks.buttons,
        "tick_turns": own.ticks.turn,
        "tick_valid": own.ticks.valid,
    }


def player_table(payload: Payload) -> PlayerTable:
    """Returns the player's rows from a payload that `player_payload` has made."""
    ticks = TickInput(payload["tick_buttons"].astype(np.float32), payload["tick_turns"], payload["tick_valid"] > 0)
    states = PlayerState.from_columns(payload["states"])
    table = PlayerTable(states, ticks, payload["weapons"].astype(np.int32))
    return table.replace(path=payload["path"], path_alive=payload["path_alive"] > 0)


def tally_payload(tally: Tally) -> Payload:
    """Returns a tally as a payload. Its block is in the message's header."""
    return {name: value for name, value in vars(tally).items() if name != "block"}


def block_payload(block: MemoryBlock) -> Payload:
    """Returns a memory block as a payload, without the input that only its owner's state model reads."""
    controls = block.controls
    return player_payload(block.own) | {
        "latents": block.latents,
        "cameras": block.cameras,
        "buttons": controls.buttons,
        "turns": controls.turns,
        "weapon": controls.weapon,
        "signals": controls.signals.columns(),
        "tan_half_fov": controls.tan_half_fov,
    }


def memory_from_payload(payload: Payload, like: Controls) -> MemoryBlock:
    """Returns the memory block in a `block_payload`. Its state model input is zeros, shaped as in `like`."""
    controls = Controls(
        buttons=payload["buttons"].astype(np.float32),
        turns=payload["turns"],
        weapon=payload["weapon"].astype(np.int32),
        signals=ObserverSignals.from_columns(payload["signals"].astype(np.int32)),
        tan_half_fov=payload["tan_half_fov"],
        state_input=np.zeros_like(like.state_input),
    )
    return MemoryBlock(payload["latents"], controls, payload["cameras"], player_table(payload))
