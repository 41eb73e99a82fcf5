"""Messages as bytes: a header, then arrays whose shapes and ranges the model fixes. Nothing else is ever parsed."""

import dataclasses
import enum
import hashlib
import math
import struct
from typing import NamedTuple

import numpy as np

from wc_jax.arrays import Array
from wc_jax.client.program import Program
from wc_jax.client.window import Remembered
from wc_jax.game import BLOCK, TURN_UNIT, VIDEO_PER_LATENT
from wc_jax.world.bank import NOTHING
from wc_jax.world.frames import Controls
from wc_jax.world.table import PlayerTable

VERSION = 1
MAX_BLOCK = (1 << 22) - 1  # Weeks of play. The bank keeps 8 bits beside a block's number.
_HEADER = struct.Struct("<2sBBB8sQQI")  # Mark, version, kind, slot, world, epoch, sequence, block.
_MARK, _NAME_BYTES, _DIGEST_BYTES = b"wc", 32, 8
_WORLD_SIZE = 1e6  # u

Body = dict[str, Array]


class Kind(enum.IntEnum):
    HELLO = 0  # Names the game and the autoencoder, and measures the round trip.
    COLUMN = 1  # A player's states and controls for a block, before it is generated.
    NOTICE = 2  # The block's cameras and depth, and the entries that are held.
    FETCH = 3
    BLOCK = 4  # The answer: latents, and what their player did.
    GONE = 5  # The answer if that entry is no longer held.


class Message(NamedTuple):
    kind: Kind
    slot: int
    epoch: int  # When the sender started. One that comes back has a later one.
    sequence: int
    block: int
    body: Body


class Refused(Exception):
    """A message that is dropped. `reason` is what it is counted under, and `remark` is for a person."""

    def __init__(self, reason: str, remark: str = "") -> None:
        self.reason, self.remark = reason, remark


class _Field(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    low: float
    high: float

    @property
    def size(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def _digest(value: object) -> bytes:
    return hashlib.sha256(repr(value).encode()).digest()[:_DIGEST_BYTES]


def _layouts(program: Program) -> dict[Kind, dict[str, _Field]]:
    game, place = program.spec.game, (-_WORLD_SIZE, _WORLD_SIZE)
    video, ticks, buttons = (BLOCK, VIDEO_PER_LATENT), (BLOCK, VIDEO_PER_LATENT * game.substeps), len(game.buttons)
    cameras, weapons = _Field("<f4", (BLOCK, 4, 4), *place), (0, len(game.weapons) - 1)
    column = {
        "states": _Field("<f4", (BLOCK, 6), *place),
        "path": _Field("<f4", (*video, 3), *place),
        "weapons": _Field("<u2", (BLOCK,), *weapons),
        "keys": _Field("u1", (*ticks, buttons + 1), 0, 1),  # The last says whether the tick exists.
        "tick_turns": _Field("<f4", (*ticks, 2), -360 / TURN_UNIT, 360 / TURN_UNIT),
    }
    hello = {name: _Field("u1", (_DIGEST_BYTES,), 0, 255) for name in ("game", "autoencoder")}
    hello |= {"name": _Field("u1", (_NAME_BYTES,), 0, 255), "times": _Field("<f8", (2,), 0, 1e12)}
    layouts = {Kind.HELLO: hello, Kind.COLUMN: column}
    if program.heads is None or not program.shares_scene:
        return layouts
    half = float(np.finfo(np.float16).max)
    notice = {
        "entry": _Field("<i4", (), NOTHING, MAX_BLOCK),
        "cameras": cameras,
        "depth": _Field("<f2", (BLOCK, *program.heads.depth_grid), 0, min(game.far, half)),
        "held": _Field("<i4", (program.spec.sampling.bank + 1,), NOTHING, MAX_BLOCK),
    }
    block = {
        "latents": _Field("<f2", (BLOCK, *program.spec.latent_shape), -half, half),
        "buttons": _Field("u1", (*video, buttons), 0, 1),
        "turns": _Field("<f4", (*video, 2), -8, 8),
        "weapon": _Field("<u2", video, *weapons),
        "signals": _Field("u1", (BLOCK, 5), 0, 2),
        "tans": _Field("<f4", (BLOCK, 2), 1e-3, 1e3),
        "cameras": cameras,
    }
    return layouts | {Kind.NOTICE: notice, Kind.FETCH: {}, Kind.BLOCK: block | column, Kind.GONE: {}}


class Wire:
    """The messages of one world: a game, an autoencoder, the model's sizes and any other `settings` that must agree."""

    def __init__(self, program: Program, autoencoder: str, settings: object = None) -> None:
        self.game, self.layouts = program.spec.game, _layouts(program)
        self._sizes = {kind: sum(f.size for f in fields.values()) for kind, fields in self.layouts.items()}
        self.largest = _HEADER.size + max(self._sizes.values())
        self._names = {
            "game": _digest(dataclasses.asdict(self.game)),
            "autoencoder": bytes.fromhex(autoencoder)[:_DIGEST_BYTES],
            "name": self.game.name.encode()[:_NAME_BYTES].ljust(_NAME_BYTES),
        }
        self._world = _digest((self._names, self.layouts, settings))

    def hello(self, sent: float, echo: float = 0.0) -> Body:
        """An answer has the time that it answers as its `echo`."""
        return {key: np.frombuffer(value, np.uint8) for key, value in self._names.items()} | {
            "times": np.array([sent, echo])
        }

    def blank(self, kind: Kind) -> Body:
        return {name: np.full(f.shape, np.clip(0, f.low, f.high), f.dtype) for name, f in self.layouts[kind].items()}

    def encode(self, message: Message) -> bytes:
        kind, slot, *numbers, body = message
        arrays = (np.asarray(body[name], f.dtype).reshape(f.shape).tobytes() for name, f in self.layouts[kind].items())
        return b"".join([_HEADER.pack(_MARK, VERSION, kind, slot, self._world, *numbers), *arrays])

    def decode(self, data: bytes) -> Message:
        """Raises only `Refused`."""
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
        body, offset = {}, _HEADER.size
        for name, f in self.layouts[kind].items():
            body[name] = np.frombuffer(data, f.dtype, math.prod(f.shape), offset).reshape(f.shape)
            offset = offset + f.size
            if not (
                np.isfinite(body[name]).all() and f.low <= float(body[name].min()) <= float(body[name].max()) <= f.high
            ):
                raise Refused("malformed", f"sent {name} that are out of range")
        if world != self._world:
            raise Refused("other_world", self._difference(body))
        if kind == Kind.NOTICE and (body["entry"] not in (NOTHING, block) or body["held"].max() > block):
            raise Refused("malformed")
        if "cameras" in body and np.abs(body["cameras"][:, :3, :3]).max() > 1.001:
            raise Refused("malformed")
        if "path" in body and not self._possible(body["states"], body["path"]):
            raise Refused("too_fast", "moved faster than the game allows")
        return Message(Kind(kind), slot, epoch, sequence, block, body)

    def _possible(self, states: np.ndarray, path: np.ndarray) -> bool:
        """Whether the states lie on the path, and no step of a living player on it is too long."""
        alive = np.repeat(states[:, 5] > 0.5, VIDEO_PER_LATENT)
        steps = np.linalg.norm(np.diff(path.reshape(-1, 3)[:, :2], axis=0), axis=-1)[alive[1:] & alive[:-1]]
        return bool((states[:, :3] == path[:, -1]).all() and (steps <= self.game.speed_limit / self.game.fps).all())

    def _difference(self, hello: Body) -> str:
        name = hello["name"].tobytes().decode(errors="replace").strip()
        if hello["game"].tobytes() != self._names["game"]:
            return f"plays the game {name!r}, which is not this {self.game.name!r}; use a model of the same game"
        if (theirs := hello["autoencoder"].tobytes()) != (ours := self._names["autoencoder"]):
            return f"has the autoencoder {theirs.hex()}, not {ours.hex()}; use a model with the same one"
        return "has other model sizes or session settings; use the same model and session file"


def of_column(own: PlayerTable) -> Body:
    keys = np.delete(own.substeps, [-3, -2], -1)
    return {
        "states": own.states,
        "path": own.path,
        "weapons": own.weapons,
        "keys": keys,
        "tick_turns": own.substeps[..., -3:-1],
    }


def to_column(body: Body) -> PlayerTable:
    substeps = np.concatenate(
        [body["keys"][..., :-1], body["tick_turns"], body["keys"][..., -1:]], -1, dtype=np.float32
    )
    return PlayerTable(body["states"], substeps, body["weapons"].astype(np.int32), path=body["path"])


def of_block(block: Remembered) -> Body:
    """Without the ticks, which only its owner's state model reads."""
    controls = {name: rows for name, rows in vars(block.controls).items() if name != "ticks"}
    return {"latents": block.latents, "cameras": block.cameras, **controls, **of_column(block.own)}


def to_block(body: Body, like: Controls) -> Remembered:
    controls = {name: np.asarray(body.get(name, 0 * rows), rows.dtype) for name, rows in vars(like).items()}
    return Remembered(body["latents"], Controls(**controls), body["cameras"], to_column(body))
