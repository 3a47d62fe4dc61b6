"""Accepts connections, and closes those that only take up a place.

A connection is *idle* unless it has sent a whole request that is being answered. Idle ones are
closed after a while, and at once if their file descriptors are needed. So clients that send
nothing, or that send slowly, cannot keep others out.
"""

import asyncio
import contextlib
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

IDLE_SECONDS = 10  # for a request's headers to arrive; its body has a limit of its own

_MOST = 4096
_SPARE_DESCRIPTORS = 64  # for the models' files, the pipes and the event loop


@dataclass
class _Connection:
    socket: socket.socket
    transport: asyncio.Transport | None = None
    since: float = field(default_factory=time.monotonic)  # when it last began to be idle
    has_request: bool = False  # whether a request's headers have come
    is_idle: bool = True


class Connections:
    """The open connections, by their client's address. As an ASGI app, it notes what each is at."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._most = app, _most_connections()
        self._open: dict[tuple[object, ...], _Connection] = {}

    async def accept(
        self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol]
    ) -> None:
        """Accept connections, each with a new `protocol`, until cancelled."""
        loop, closing = asyncio.get_running_loop(), asyncio.create_task(self._close_idle())
        listener.setblocking(False)
        try:
            while True:
                try:
                    client, address = await loop.sock_accept(listener)
                except OSError:  # as when the whole system has no descriptor left
                    await asyncio.sleep(0.05)
                    continue
                await self._make_room()
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._open[_key(address, client.getsockname())] = connection = _Connection(client)
                with contextlib.suppress(OSError):
                    connection.transport, _ = await loop.connect_accepted_socket(protocol, client)
        finally:
            closing.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        key = _key(scope.get("client") or (), scope.get("server") or ())
        if not (connection := self._open.get(key)):
            return await self._app(scope, receive, send)

        async def noting_the_end() -> Message:
            message = await receive()
            connection.is_idle &= bool(message.get("more_body"))
            return message

        connection.has_request, connection.is_idle = True, scope["method"] == "POST"
        try:
            await self._app(scope, noting_the_end, send)
        finally:
            connection.has_request, connection.is_idle = False, True
            connection.since = time.monotonic()

    async def _make_room(self) -> None:
        while len(self._open) >= self._most:
            self._forget_closed()
            idle = [c for c in self._open.values() if c.is_idle and c.transport]
            if len(self._open) >= self._most and idle:
                oldest = min(idle, key=lambda connection: connection.since)
                assert oldest.transport
                oldest.transport.abort()
            await asyncio.sleep(0 if idle else 0.05)

    async def _close_idle(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._forget_closed()
            for connection in self._open.values():
                is_overdue = time.monotonic() - connection.since > IDLE_SECONDS
                if connection.transport and is_overdue and not connection.has_request:
                    connection.transport.close()

    def _forget_closed(self) -> None:
        self._open = {key: c for key, c in self._open.items() if c.socket.fileno() >= 0}


def _key(client: tuple[object, ...], server: tuple[object, ...]) -> tuple[object, ...]:
    return *client[:2], *server[:1]


def _most_connections() -> int:
    """Return how many connections there are descriptors for, once the process has all it may."""
    if sys.platform == "win32":
        return _MOST
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST + _SPARE_DESCRIPTORS
    if 0 <= soft < wanted:
        soft = min(wanted, hard) if hard >= 0 else wanted
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return _MOST if soft < 0 else max(soft // 2, min(_MOST, soft - _SPARE_DESCRIPTORS))
