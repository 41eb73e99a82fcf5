"""The page's server. It admits only requests from its own origin, and beyond loopback only those with the token."""

import asyncio
import contextlib
import dataclasses
import hmac
import json
import secrets
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from aiohttp import WSMsgType, web

from wc_jax.errors import InputError
from wc_jax.files import parse
from wc_jax.net.links import TokenBucket
from wc_jax.net.session_config import is_loopback
from wc_jax.play.controllers import KeyboardInput
from wc_jax.play.runner import PlayerRunner

_STATIC = Path(__file__).with_name("static")
_FILES = {"/": "index.html", "/play.js": "play.js", "/play.css": "play.css"}
_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"
_MAX_BYTES = 1024  # The size of a message from a tab.
_RATE = 250  # The messages that a tab may send in a second.
_MAX_TABS = 32
_BACKLOG = 32  # The messages that may wait to be sent to a tab.


@dataclasses.dataclass(frozen=True)
class _Request:
    """A message from a browser tab: the seat that it wants, and its keyboard and mouse input."""

    seat: int | None = None
    spectate: bool = False
    held: tuple[str, ...] = ()
    turn: tuple[float, float] = (0.0, 0.0)
    stamp: float = 0.0

    def __post_init__(self) -> None:
        if max(map(abs, self.turn)) > 1e4:
            raise ValueError("turn is too large")


@dataclasses.dataclass(eq=False)
class _Tab:
    """A connected browser tab, with a queue that drops its oldest message when it is full."""

    seat: PlayerRunner | None = None
    spectating: bool = False
    outbox: asyncio.Queue[str] = dataclasses.field(default_factory=lambda: asyncio.Queue(_BACKLOG))

    def send(self, text: str) -> None:
        if self.outbox.full():
            self.outbox.get_nowait()
        self.outbox.put_nowait(text)


class Server:
    """The HTTP and WebSocket server that connects browser tabs to the `seats` on this machine.

    `world` is what the page needs before the first block. Its "seats" include those on other machines.
    """

    def __init__(self, seats: list[PlayerRunner], world: dict[str, Any], host: str) -> None:
        self._seats = {seat.slot: seat for seat in seats}
        self._world = world
        self._host = host
        self._token = secrets.token_urlsafe(16)
        self._tabs: set[_Tab] = set()

    def show(self, block: dict[str, Any]) -> None:
        """Sends a block to the tab in its seat and to all spectators. A seat's thread may call it."""
        text = json.dumps({"block": block})

        def send() -> None:
            for tab in self._tabs:
                if tab.spectating or (tab.seat and tab.seat.slot == block["slot"]):
                    tab.send(text)

        self._loop.call_soon_threadsafe(send)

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

    def _place(self, tab: _Tab, slot: int | None, spectating: bool) -> None:
        """Gives a tab the seat in `slot` if it is free, and tells all tabs."""
        if tab.seat:
            tab.seat.keyboard = None
        seat = self._seats.get(slot) if slot is not None else None
        tab.seat = seat if seat and not seat.keyboard else None
        tab.spectating = spectating
        if tab.seat:
            tab.seat.keyboard = KeyboardInput()
        spectators = any(other.spectating for other in self._tabs)
        seats = list(self._seats.values())
        for seat in seats:
            seat.watched = spectators or seat.keyboard is not None
        seats[0].relayed = [row["slot"] for row in self._world["seats"] if spectators and not row["local"]]
        for other in self._tabs:
            taken = [seat.slot for seat in seats if seat.keyboard]
            other.send(json.dumps({"seating": {"taken": taken, "own": other.seat and other.seat.slot}}))

    async def _socket(self, request: web.Request) -> web.StreamResponse:
        """Serves one tab's WebSocket, until the tab leaves or sends too much or anything invalid."""
        if len(self._tabs) >= _MAX_TABS:
            raise web.HTTPServiceUnavailable(text=f"{_MAX_TABS} tabs are open; close one.")
        socket = web.WebSocketResponse(max_msg_size=_MAX_BYTES, heartbeat=10, compress=False)
        tab = _Tab()
        allowance = TokenBucket(_RATE)
        await socket.prepare(request)

        async def forward() -> None:
            with contextlib.suppress(ConnectionError):
                await socket.send_json({"world": self._world})
                while True:
                    await socket.send_str(await tab.outbox.get())

        sending = asyncio.create_task(forward())
        place: tuple[int | None, bool] = None, False
        self._tabs.add(tab)
        try:
            self._place(tab, *place)
            async for message in socket:
                if message.type != WSMsgType.TEXT or not allowance.take():
                    break
                try:
                    said = parse(json.loads(message.data), _Request, "a tab")
                except (ValueError, RecursionError):
                    break
                if place != (said.seat, said.spectate):
                    place = said.seat, said.spectate
                    self._place(tab, *place)
                if tab.seat and tab.seat.keyboard:
                    tab.seat.keyboard.update(set(said.held) & set(self._world["keys"].values()), said.turn, said.stamp)
        finally:
            self._tabs.remove(tab)
            self._place(tab, None, False)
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
