"""A peer's ZeroMQ sockets, on a thread of their own. They pass on only well-formed, fresh and authentic messages."""

import collections
import contextlib
import heapq
import itertools
import os
import queue
import random
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Protocol

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils.monitor import recv_monitor_message

from wc_jax.errors import InputError
from wc_jax.net.messages import Kind, Message, MessageCodec, Payload, Refused
from wc_jax.net.session_config import Keys, Member, SessionConfig, is_loopback, split_address

RATE = 400  # Messages in a second from each peer, and in a burst.
_FETCH_COST = 20  # In messages, because the answer is large.
_MAX_FRAME = 1 << 22  # Above this and twice the largest message, ZeroMQ hangs up unread.
_GREET_SECONDS = 0.5
_LINGER_SECONDS = 2.0
_QUEUE = 16
_EPOCHS_KEPT = 64
_FAILED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL


class Receiver(Protocol):
    """What `Links` hands its messages to. Its methods are called on the sockets' thread."""

    def deliver(self, message: Message) -> tuple[Kind, Payload] | None:
        """Takes in a message, and returns the kind and the payload of any answer. It may raise `Refused`."""

    def note_refusal(self, slot: int, remark: str) -> None:
        """Notes why a message from the peer in `slot` was refused."""


class TokenBucket:
    """A rate limiter that allows a cost of `rate` in a second, and as much in a burst."""

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._tokens = rate
        self._time = time.monotonic()

    def take(self, cost: float = 1) -> bool:
        """Spends `cost` tokens if there are enough, and returns whether it did."""
        now = time.monotonic()
        self._tokens = min(self._tokens + self._rate * (now - self._time), self._rate)
        self._time = now
        allowed = self._tokens >= cost
        if allowed:
            self._tokens -= cost
        return allowed


class _Link:
    """The connection to one other peer, with its send queue and its rate limits."""

    def __init__(self, member: Member) -> None:
        self.member = member
        self.route = b""  # Its routing id at this peer's router, if the other peer dials.
        self.dealer: zmq.Socket | None = None  # The socket, if this peer dials.
        self.waiting: collections.deque[tuple[Kind, int, Payload]] = collections.deque(maxlen=_QUEUE)
        self.sent = itertools.count()  # Numbers the outgoing messages.
        self.seen = (0, 0)  # The epoch and the sequence number of the last accepted message.
        self.retired: collections.deque[int] = collections.deque(maxlen=_EPOCHS_KEPT)  # Its earlier epochs.
        self.inward = TokenBucket(RATE)
        self.outward = TokenBucket(RATE / 2)


class _KnownKeys:
    """The callback by which ZeroMQ admits only the session's public keys."""

    def __init__(self, config: SessionConfig) -> None:
        self._keys = {str(peer.key).encode() for peer in config.peers}

    def callback(self, domain: str, key: bytes) -> bool:
        return key in self._keys


def _key_of(frame: zmq.Frame) -> str:
    """Returns the public key with which a frame's connection was admitted."""
    return str(frame.get("User-Id"))


class Links:
    """One peer's connections to all others.

    `dropped` counts the dropped messages by reason, and `received` counts the accepted bytes by kind.
    """

    def __init__(
        self, config: SessionConfig, slot: int, keys: Keys | None, codec: MessageCodec, receiver: Receiver
    ) -> None:
        self._config = config
        self._own = config.member(slot)
        self._keys = keys
        self._codec = codec
        self._receiver = receiver
        self._epoch = 1 + secrets.randbits(63)
        self._random = random.Random(f"{config.seed} {slot}")
        self._links = {peer.slot: _Link(peer) for peer in config.peers if peer.slot != slot}
        self._outbox: queue.SimpleQueue[tuple[int, Kind, int, Payload]] = queue.SimpleQueue()
        self._linger = _LINGER_SECONDS + config.simulate.delay if config.mode == "lockstep" else 0  # For last messages.
        self._delayed: list[tuple] = []
        self._order = itertools.count()
        self._closing = float("inf")
        self.dropped: collections.Counter[str] = collections.Counter()
        self.received: collections.Counter[Kind] = collections.Counter()

    def send(self, slot: int, kind: Kind, block: int, payload: Payload) -> None:
        """Queues a message for the peer in `slot`. Any thread may call it, and it never blocks."""
        self._outbox.put((slot, kind, block, payload))
        with contextlib.suppress(BlockingIOError):
            self._bell.send(b".")

    def broadcast(self, kind: Kind, block: int, payload: Payload) -> None:
        """Queues a message for every other peer."""
        for slot in self._links:
            self.send(slot, kind, block, payload)

    @contextlib.contextmanager
    def open(self, listen: str | None = None, *, nearby: Mapping[int, str] | None = None) -> Iterator[None]:
        """Opens the sockets and runs their thread, for the length of a `with` block.

        It listens at the member's own address, or at `listen` if that is another on this machine. Peers that are
        `nearby`, behind the same router, are dialled at those addresses in place of their own.
        """
        with contextlib.ExitStack() as stack:
            context = zmq.Context()
            stack.callback(context.term)
            self._ear, self._bell = map(stack.enter_context, socket.socketpair())
            self._bell.setblocking(False)
            if self._keys:
                guard = ThreadAuthenticator(context)
                guard.configure_curve_callback("*", _KnownKeys(self._config))
                guard.start()
                stack.callback(guard.stop)
            self._router = stack.enter_context(self._socket(context, zmq.ROUTER))
            self._monitor = stack.enter_context(self._router.get_monitor_socket(_FAILED | zmq.EVENT_DISCONNECTED))
            stack.callback(self._router.disable_monitor)
            if address := listen or self._own.address:
                self._bind(address)
            for link in self._links.values():
                if self._own.dials(link.member):
                    link.dealer = stack.enter_context(
                        self._dial(context, link.member, (nearby or {}).get(link.member.slot))
                    )
            thread = threading.Thread(target=self._run, name=f"links {self._own.slot}", daemon=True)
            thread.start()
            try:
                yield
            finally:
                self._closing = time.monotonic() + self._linger
                thread.join()

    def _socket(self, context: zmq.Context, kind: int) -> zmq.Socket:
        made = context.socket(kind)
        made.maxmsgsize = max(_MAX_FRAME, 2 * self._codec.largest)
        made.rcvhwm = _QUEUE
        made.sndhwm = _QUEUE
        made.linger = int(1e3 * self._linger)
        made.heartbeat_ivl = 2000
        made.heartbeat_timeout = 10_000
        if self._keys:
            made.curve_publickey = self._keys.public.encode()
            made.curve_secretkey = self._keys.secret.encode()
        return made

    def _bind(self, address: str) -> None:
        host, port = split_address(address)
        if not (self._keys or is_loopback(host)):
            raise InputError(f"{address}: is not loopback; give every peer a key from `wc-jax keys`")
        self._router.curve_server = bool(self._keys)
        self._router.router_mandatory = True
        try:
            self._router.bind(f"tcp://{socket.gethostbyname(host)}:{port}")
        except (OSError, zmq.ZMQError) as error:
            cause = str(error.strerror).split(" (")[0]
            raise InputError(f"{address}: cannot be listened on ({cause}); use a free port of this machine") from None

    def _dial(self, context: zmq.Context, other: Member, address: str | None) -> zmq.Socket:
        dealer = self._socket(context, zmq.DEALER)
        dealer.immediate = True
        dealer.routing_id = bytes([1 + self._own.slot]) + os.urandom(15)
        if other.key:
            dealer.curve_serverkey = other.key.encode()
        dealer.connect(f"tcp://{address or other.address}")
        return dealer

    def _run(self) -> None:
        poller = zmq.Poller()
        greeting = 0.0
        dealers = {link.dealer: link for link in self._links.values() if link.dealer}
        for source in (self._ear, self._router, self._monitor, *dealers):
            poller.register(source, zmq.POLLIN)
        while (now := time.monotonic()) < self._closing:
            if now >= greeting and self._closing == float("inf"):
                self.broadcast(Kind.HELLO, 0, self._codec.hello(now))
                greeting = now + _GREET_SECONDS
            if not self._flush(now) and self._closing < float("inf"):
                return
            pause = min([0.05, *(due - now for due, *_ in self._delayed[:1])])
            for source, _ in poller.poll(max(1, int(1e3 * pause))):
                if source is self._monitor:
                    failed = recv_monitor_message(source)["event"] & _FAILED
                    self.dropped["unauthenticated" if failed else "disconnects"] += 1
                elif isinstance(source, zmq.Socket):
                    self._receive(source.recv_multipart(copy=False), dealers.get(source))
                else:
                    self._ear.recv(4096)

    def _flush(self, now: float) -> bool:
        """Sends what is due and can be sent. Returns whether anything but a greeting is still to go."""
        simulation = self._config.simulate
        while not self._outbox.empty():
            item = self._outbox.get()
            due = now + self._random.gauss(simulation.delay, simulation.jitter)
            if self._random.random() >= simulation.loss:
                heapq.heappush(self._delayed, (due, next(self._order), *item))
        while self._delayed and self._delayed[0][0] <= now:
            _, _, slot, kind, block, payload = heapq.heappop(self._delayed)
            if kind == Kind.HELLO:  # A late one would spoil the round trip's time.
                self._transmit(self._links[slot], kind, block, payload)
            else:
                self._links[slot].waiting.append((kind, block, payload))
        for link in self._links.values():
            while link.waiting and self._transmit(link, *link.waiting[0]):
                link.waiting.popleft()
        return any(item[3] != Kind.HELLO for item in self._delayed) or any(
            link.waiting for link in self._links.values()
        )

    def _transmit(self, link: _Link, kind: Kind, block: int, payload: Payload) -> bool:
        """Sends a message if the connection and its rate limit allow it, and returns whether it did."""
        ready = link.dealer.poll(0, zmq.POLLOUT) if link.dealer else link.route
        if not (ready and link.outward.take(1 + _FETCH_COST if kind == Kind.FETCH else 1)):
            return False
        data = self._codec.encode(Message(kind, self._own.slot, self._epoch, next(link.sent), block, payload))
        try:
            (link.dealer or self._router).send_multipart([data] if link.dealer else [link.route, data], zmq.DONTWAIT)
        except zmq.ZMQError as error:  # Its queue is full, or it has hung up.
            if error.errno != zmq.EAGAIN:
                link.route = b""
            return False
        return True

    def _receive(self, frames: list[zmq.Frame], link: _Link | None) -> None:
        """Checks a message and delivers it, or counts it as dropped.

        `link` is given if this peer dialled the connection, and so already knew the other's key.
        """
        route = b"" if link else frames.pop(0).bytes
        link = link or self._links.get(route[0] - 1)
        try:
            if link is None or (route and self._keys and _key_of(frames[0]) != link.member.key):
                raise Refused("impersonating")
            if not link.inward.take():
                raise Refused("too_many")
            message = self._accept(link, frames, route)
            if answer := self._receiver.deliver(message):
                self.send(message.slot, answer[0], message.block, answer[1])
        except Refused as refusal:
            self.dropped[refusal.reason] += 1
            if link and refusal.remark:
                link.route = link.route or route  # So that it hears this peer's greeting, and can say what differs.
                self._receiver.note_refusal(link.member.slot, refusal.remark)

    def _accept(self, link: _Link, frames: list[zmq.Frame], route: bytes) -> Message:
        """Decodes a message, and refuses it if it names another sender, is a replay, or is one fetch too many."""
        if len(frames) != 1:
            raise Refused("malformed")
        message = self._codec.decode(frames[0].bytes)
        if message.slot != link.member.slot:
            raise Refused("impersonating")
        epoch, sequence = link.seen
        if message.epoch in link.retired or (message.epoch == epoch and message.sequence <= sequence):
            raise Refused("replayed")
        if message.kind == Kind.FETCH and not link.inward.take(_FETCH_COST):
            raise Refused("too_many")
        if message.epoch != epoch:
            link.retired.append(epoch)
        link.seen = (message.epoch, message.sequence)
        link.route = route
        self.received[message.kind] += len(frames[0])
        return message
