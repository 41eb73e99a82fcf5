"""The page's server. It admits only requests from its own origin, and beyond loopback only those with the token."""

import asyncio
import contextlib
import dataclasses
import hmac
import json
import secrets
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from aiohttp import WSMsgType, web

from wc_jax.errors import InputError
from wc_jax.net.links import TokenBucket
from wc_jax.net.session_config import is_loopback
from wc_jax.play.runner import PlayerRunner
from wc_jax.system.files import Record, parse

_STATIC = Path(__file__).with_name("static")
_FILES = {"/": "index.html"} | {f"/{path.name}": path.name for path in _STATIC.glob("*.*s")}
_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"
_MAX_BYTES = 1024  # The size of a message from a tab.
_RATE = 250  # The messages that a tab may send in a second.
_MAX_TABS = 32
_BACKLOG = 32  # The messages that may wait to be sent to a tab.
_KEPT_SECONDS = 30.0  # How long a seat waits for a tab that has gone, before a bot or anyone else may have it.
_HEARTBEAT_SECONDS = 6


@dataclasses.dataclass(frozen=True)
class _Place:
    """The seat that a tab asks for, and whether it watches everyone."""

    name: str  # Its browser's own choice, which all tabs of that browser share.
    seat: int | None = None  # With None it is the seat that this name last had, and with -1 it is none.
    spectate: bool = False


@dataclasses.dataclass(frozen=True)
class _Request:
    """A message from a browser tab: any new place that it asks for, its overlays, and its person's input."""

    place: _Place | None = None
    overlays: tuple[Literal["field", "depth", "memory"], ...] = ()
    hands: str = ""  # The `Hands.name` that the input is for.
    held: tuple[str, ...] = ()
    turned: tuple[float, float] = (0.0, 0.0)
    rate: tuple[float, float] = (0.0, 0.0)
    stamp: float = 0.0

    def __post_init__(self) -> None:
        if max(map(abs, self.turned)) > 1e9 or max(map(abs, self.rate)) > 1e4:
            raise ValueError("the turn is too large")


@dataclasses.dataclass(eq=False)
class _Tab:
    """A connected browser tab, with a queue that drops its oldest message when it is full."""

    seat: PlayerRunner | None = None
    place: _Place = _Place("", -1)
    overlays: tuple[str, ...] = ()
    outbox: asyncio.Queue[str] = dataclasses.field(default_factory=lambda: asyncio.Queue(_BACKLOG))

    def send(self, text: str) -> None:
        if self.outbox.full():
            self.outbox.get_nowait()
        self.outbox.put_nowait(text)


class Server:
    """The HTTP and WebSocket server that connects browser tabs to the `seats` on this machine.

    `world` is what the page needs before the first block. Its "seats" include those on other machines.
    """

    def __init__(self, seats: list[PlayerRunner], world: Record, host: str) -> None:
        self._seats = {seat.slot: seat for seat in seats}
        self._world = world
        self._host = host
        self._token = secrets.token_urlsafe(16)
        self._tabs: set[_Tab] = set()
        self._holders: dict[int, str] = {}  # The name of the browser that has each seat, or last had it.
        self._waiting: dict[tuple[int, int], Record] = {}  # Frames that are not due yet, by slot and number.
        self._on_screen: dict[int, int] = {}  # The number of each slot's newest frame.

    def show(self, frame: Record, due: float) -> None:
        """Has a video frame sent when it is `due`, or in place of an earlier version. A seat's thread may call it."""

        def schedule() -> None:
            key = frame["slot"], frame["number"]
            if key not in self._waiting:
                self._loop.call_at(due, self._send, key)
            self._waiting[key] = self._waiting.get(key, {}) | frame

        self._loop.call_soon_threadsafe(schedule)

    def _send(self, key: tuple[int, int]) -> None:
        """Sends a frame to the tab in its seat and to all spectators, and its map to those who have no place yet."""
        slot, number = key
        frame = self._waiting.pop(key)
        if number < self._on_screen.get(slot, 0):
            return
        self._on_screen[slot] = number
        text = json.dumps({"frame": frame})
        for tab in self._tabs:
            if tab.place.spectate or (tab.seat and tab.seat.slot == slot):
                tab.send(text)
            elif not tab.seat and slot == min(self._seats):
                tab.send(json.dumps({"players": frame["players"], "peers": frame.get("peers")}))

    @web.middleware
    async def _guard(self, request: web.Request, handler: Callable[[web.Request], Awaitable]) -> web.StreamResponse:
        """Refuses a request from another origin, or without the token where that is needed.

        The name in `Host` is checked too, because another site can point a name of its own at loopback.
        """
        try:
            host = request.url.host or ""
            origin = urlsplit(request.headers.get("Origin", f"//{request.host}")).netloc
        except ValueError:
            raise web.HTTPBadRequest() from None
        cookie = f"wc_jax_{self._port}"
        token = request.query.get("token") or request.cookies.get(cookie, "")
        known = hmac.compare_digest(token.encode(errors="replace"), self._token.encode())
        if origin != request.host or not (known or (is_loopback(self._host) and is_loopback(host))):
            raise web.HTTPForbidden(text="Open the link that `wc-jax play` printed, with its token.")
        response = await handler(request)
        if not response.prepared:
            response.headers.update({"Content-Security-Policy": _POLICY, "Referrer-Policy": "no-referrer"})
            if known:
                response.set_cookie(cookie, token, httponly=True, samesite="Strict")
        return response

    async def _file(self, request: web.Request) -> web.StreamResponse:
        return web.FileResponse(_STATIC / _FILES[request.path], headers={"Cache-Control": "no-cache"})

    def _is_open(self, slot: int, name: str) -> bool:
        """Returns whether no tab is in a seat, and it is not kept for another `name`."""
        seat = self._seats[slot]
        return all(tab.seat is not seat for tab in self._tabs) and (not seat.hands or self._holders[slot] == name)

    def _place(self, tab: _Tab, place: _Place) -> None:
        """Gives a tab the seat that it asks for, if that is open. Otherwise the tab keeps the one that it has."""
        tab.place = place
        wanted = place.seat
        if wanted is None and not tab.seat:
            own = (slot for slot, name in self._holders.items() if name == place.name)
            wanted = next((slot for slot in own if self._is_open(slot, place.name)), None)
        if wanted is not None and (wanted not in self._seats or self._is_open(wanted, place.name)):
            if tab.seat:
                tab.seat.hands = None
                del self._holders[tab.seat.slot]
            tab.seat = self._seats.get(wanted)
            if tab.seat:
                self._holders[wanted] = place.name
                tab.seat.new_hands()
        self._announce()

    def _leave(self, tab: _Tab) -> None:
        """Removes a tab. Its player stands still for a while, unless another tab of its browser waits for the seat."""
        self._tabs.remove(tab)
        if seat := tab.seat:
            hands = seat.new_hands()

            def release() -> None:
                if seat.hands is hands:
                    seat.hands = None
                    self._announce()

            self._loop.call_later(_KEPT_SECONDS, release)
            for other in self._tabs:
                if not other.seat and other.place.name == tab.place.name:
                    self._place(other, other.place)
        self._announce()

    def _note_wishes(self) -> None:
        """Tells each seat what the tabs show of it."""
        lead = self._seats[min(self._seats)]
        for seat in self._seats.values():
            tabs = [tab for tab in self._tabs if tab.place.spectate or tab.seat is seat]
            wanted = {name for tab in tabs for name in ("view", *tab.overlays)}
            seat.wanted = wanted | {"map"} if seat is lead and self._tabs else wanted
        spectators = any(tab.place.spectate for tab in self._tabs)
        lead.relayed = [row["slot"] for row in self._world["seats"] if spectators and not row["local"]]

    def _announce(self) -> None:
        """Tells all tabs which seats are taken, which of those their browser has, and which is their own."""
        self._note_wishes()
        taken = [seat.slot for seat in self._seats.values() if seat.hands]
        for tab in self._tabs:
            own = {"own": tab.seat and tab.seat.slot, "hands": tab.seat and tab.seat.hands and tab.seat.hands.name}
            yours = [slot for slot in taken if self._holders[slot] == tab.place.name]
            tab.send(json.dumps({"seating": {"taken": taken, "yours": yours, "spectating": tab.place.spectate, **own}}))

    def _hear(self, tab: _Tab, said: _Request) -> None:
        if said.place:
            self._place(tab, said.place)
        if said.overlays != tab.overlays:
            tab.overlays = said.overlays
            self._note_wishes()
        if tab.seat and (hands := tab.seat.hands) and hands.name == said.hands:
            hands.update(set(said.held) & set(self._world["keys"].values()), said.turned, said.rate, said.stamp)

    async def _socket(self, request: web.Request) -> web.StreamResponse:
        """Serves one tab's WebSocket, until the tab leaves or sends too much or anything invalid."""
        if len(self._tabs) >= _MAX_TABS:
            raise web.HTTPServiceUnavailable(text=f"{_MAX_TABS} tabs are open; close one.")
        socket = web.WebSocketResponse(max_msg_size=_MAX_BYTES, heartbeat=_HEARTBEAT_SECONDS, compress=False)
        tab = _Tab()
        allowance = TokenBucket(_RATE)
        await socket.prepare(request)

        async def forward() -> None:
            with contextlib.suppress(ConnectionError):
                await socket.send_json({"world": self._world})
                while True:
                    await socket.send_str(await tab.outbox.get())

        sending = asyncio.create_task(forward())
        self._tabs.add(tab)
        try:
            self._announce()
            async for message in socket:
                if message.type != WSMsgType.TEXT or not allowance.take():
                    break
                try:
                    said = parse(json.loads(message.data), _Request, "a tab")
                except (ValueError, RecursionError):
                    break
                self._hear(tab, said)
        finally:
            self._leave(tab)
            sending.cancel()
        await socket.close()
        return socket

    @contextlib.asynccontextmanager
    async def listening(self, port: int) -> Any:
        """Serves on `port` for the length of an `async with` block, and yields the page's link."""
        app = web.Application(middlewares=[self._guard])
        self._loop = asyncio.get_running_loop()
        app.add_routes([web.get("/socket", self._socket), *(web.get(path, self._file) for path in _FILES)])
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5)
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, self._host, port).start()
            except OSError as error:
                raise InputError(
                    f"--port: cannot listen on {self._host}:{port} ({error.strerror}); choose another"
                ) from None
            self._port = runner.addresses[0][1]
            query = "" if is_loopback(self._host) else f"?token={self._token}"
            yield f"http://{self._host}:{self._port}/{query}"
        finally:
            await runner.cleanup()
