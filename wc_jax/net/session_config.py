"""The session file, which says who plays, where and what, and the CURVE keys by which peers know each other."""

import contextlib
import dataclasses
import ipaddress
import re
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import zmq

from wc_jax.errors import InputError
from wc_jax.game import MAX_CLIENTS
from wc_jax.system.files import atomic_write, read_json, write_json

FORMAT = 1
_KEY = re.compile(r"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}")  # Z85.


def split_address(address: str) -> tuple[str, int]:
    """Returns the host and the port of "HOST:PORT", or raises a `ValueError`."""
    match = re.fullmatch(r"([\w.-]+):(\d{1,5})", address, re.ASCII)
    if not match or not 0 < int(match[2]) < 1 << 16:
        raise ValueError(f"address must be HOST:PORT, not {address!r:.60}")
    return match[1], int(match[2])


def is_loopback(host: str) -> bool:
    """Returns whether `host` is a loopback address or "localhost". No name is resolved."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def free_addresses(count: int) -> list[str]:
    """Returns `count` loopback addresses whose ports are free at this moment."""
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]


@dataclasses.dataclass(frozen=True)
class Member:
    """One peer's entry in the session file."""

    slot: int
    address: str | None = None  # Where the others reach it. One member may have none, and then dials them all.
    key: str | None = None  # Its public CURVE key.

    def __post_init__(self) -> None:
        if self.address is not None:
            split_address(self.address)
        if not 0 <= self.slot < MAX_CLIENTS:
            raise ValueError(f"slot must be between 0 and {MAX_CLIENTS - 1}")
        if self.key is not None and not _KEY.fullmatch(self.key):
            raise ValueError("key must be the 40 characters that `wc-jax keys` printed")

    def dials(self, other: "Member") -> bool:
        """Returns whether this member makes the one connection between it and `other`.

        The member without an address makes it, or else the one in the higher slot.
        """
        return other.address is not None and (self.address is None or self.slot > other.slot)


@dataclasses.dataclass(frozen=True)
class NetworkSimulation:
    """A simulated network, applied to all that a peer sends. Times are seconds, one way."""

    delay: float = 0.0
    jitter: float = 0.0  # The standard deviation of the delay.
    loss: float = 0.0

    def __post_init__(self) -> None:
        if not (0 <= self.delay <= 10 and 0 <= self.jitter <= 10 and 0 <= self.loss <= 1):
            raise ValueError("delay and jitter must be between 0 and 10, and loss between 0 and 1")


@dataclasses.dataclass(frozen=True)
class SessionConfig:
    """The settings that all peers of a session share.

    In "latest" mode, peers follow a common clock and extrapolate the states of those that are late. In "lockstep" mode,
    they wait for every message.
    """

    peers: tuple[Member, ...]
    mode: Literal["latest", "lockstep"] = "latest"
    round: str | None = None
    seconds: float = 20.0
    states: Literal["recorded", "predicted"] = "predicted"
    scene: Literal["on", "off"] = "on"
    seed: int = 0
    patience: float = 0.25  # Latest: the share of a block that is set aside for messages to arrive.
    timeout: float = 120.0  # Lockstep: seconds of waiting for a peer that end the session.
    simulate: NetworkSimulation = dataclasses.field(default_factory=NetworkSimulation)

    def __post_init__(self) -> None:
        count = len(self.peers)
        keys = [peer.key for peer in self.peers if peer.key]
        addresses = [peer.address for peer in self.peers if peer.address]
        if not count or len(self.slots) != count or len(set(addresses)) != len(addresses):
            raise ValueError("peers must list at least one member, and no slot or address twice")
        if len(addresses) < count - 1:
            raise ValueError("peers may have only one member without an address")
        if keys and len(set(keys)) != count:
            raise ValueError("peers must each have a key of their own, if any has one")
        if not keys and (far := [at for at in addresses if not is_loopback(split_address(at)[0])]):
            raise ValueError(f"{far[0]} is not loopback, so every peer needs a key from `wc-jax keys`")
        if self.mode == "lockstep" and self.simulate.loss:
            raise ValueError("lockstep needs every message, so simulate.loss must be 0")
        if not (0 <= self.patience < 1 and 0 < self.seconds <= 86_400 and self.timeout > 0 and 0 <= self.seed <= 2**30):
            raise ValueError("patience must be below 1, seconds at most a day, seed at most 2^30, and nothing negative")

    @property
    def slots(self) -> list[int]:
        """The members' slots, in ascending order."""
        return sorted({peer.slot for peer in self.peers})

    def member(self, slot: int) -> Member:
        """Returns the member in `slot`."""
        return next(peer for peer in self.peers if peer.slot == slot)

    def write(self, path: Path) -> None:
        """Writes the session file."""
        write_json(path, {"format": FORMAT, **dataclasses.asdict(self)})


@dataclasses.dataclass(frozen=True)
class Keys:
    """A peer's CURVE key pair, in Z85."""

    public: str
    secret: str = dataclasses.field(repr=False)

    def __post_init__(self) -> None:
        with contextlib.suppress(zmq.ZMQError):
            if _KEY.fullmatch(self.secret) and zmq.curve_public(self.secret.encode()).decode() == self.public:
                return
        raise ValueError("public and secret must be a pair from `wc-jax keys`")

    @classmethod
    def new(cls) -> "Keys":
        """Generates a key pair."""
        return cls(*(key.decode() for key in zmq.curve_keypair()))


def with_new_keys(
    slots: Sequence[int], addresses: Sequence[str | None] | None = None, **settings: Any
) -> tuple[SessionConfig, dict[int, Keys]]:
    """Returns a session and each slot's new keys. Without `addresses`, the peers get free loopback ports."""
    keys = {slot: Keys.new() for slot in slots}
    places = addresses or free_addresses(len(slots))
    members = (Member(slot, at, keys[slot].public) for slot, at in zip(slots, places, strict=True))
    return SessionConfig(tuple(members), **settings), keys


@dataclasses.dataclass(frozen=True)
class Invitation:
    """A seat in someone's game. Whoever has it can play there."""

    session: SessionConfig
    keys: Keys

    def __post_init__(self) -> None:
        if all(peer.key != self.keys.public for peer in self.session.peers):
            raise ValueError("keys must be those of one of the session's peers")

    @property
    def slot(self) -> int:
        """The slot to which the keys belong."""
        return next(peer.slot for peer in self.session.peers if peer.key == self.keys.public)


def write_secret(path: Path, value: Keys | Invitation) -> None:
    """Writes keys or an invitation to a new file that only its owner can read."""
    if path.exists():
        raise InputError(f"{path}: already exists; choose another name, or remove it")
    with atomic_write(path) as draft:
        write_json(draft, {"format": FORMAT, **dataclasses.asdict(value)})
        draft.chmod(0o600)


def read_for_peer(path: Path, *, slot: int, key: Path | None, listen: str | None) -> tuple[SessionConfig, Keys | None]:
    """Reads a session file and, if it has keys, those of the peer in `slot`. It checks that peer's other options."""
    config = read_json(path, SessionConfig, FORMAT)
    if slot not in config.slots:
        raise InputError(f"--slot: {path} lists only the slots {config.slots}; name one of them")
    try:
        if listen is not None:
            split_address(listen)
    except ValueError as error:
        raise InputError(f"--listen: {error}; correct it") from None
    wanted = config.member(slot).key
    keys = read_json(key, Keys, FORMAT) if key else None
    if wanted != (keys and keys.public):
        remedy = "name that peer's file from `wc-jax keys`" if wanted else "leave it out, or list every peer's key"
        raise InputError(f"--key: does not match what the session lists for slot {slot}; {remedy}")
    return config, keys
