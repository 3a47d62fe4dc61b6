"""The server's log, which has one line for each request, and never any of a client's text."""

import contextlib
import os
import queue
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

# The keys in a request's scope under which its handler leaves more for the log.
DETAILS, STATUS = "lmcast.details", "lmcast.status"

_POLLED = ("/health", "/metrics")  # monitors ask for these all the time
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_MOST_WAITING_LINES = 10_000


class RequestLog:
    """Writes lines to standard error from a thread, so that a stalled reader stalls no request."""

    def __init__(self) -> None:
        self._lines = queue.Queue[str | None](_MOST_WAITING_LINES)

    def add(self, line: str | None) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(line)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Write the lines for the duration of the block, and for at most a second after it."""
        (thread := threading.Thread(target=self._write, daemon=True)).start()
        try:
            yield
        finally:
            self.add(None)
            thread.join(1)

    def _write(self) -> None:
        for line in iter(self._lines.get, None):
            with contextlib.suppress(OSError):  # `print` would hold a lock that the exit needs
                os.write(sys.stderr.fileno(), f"{line}\n".encode(errors="replace"))


@dataclass(frozen=True)
class Logged:
    """Middleware that logs each request when it has ended."""

    app: ASGIApp
    log: RequestLog

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()

        async def noting_status(message: Message) -> None:
            if message["type"] == "http.response.start":
                scope[STATUS] = message["status"]
            await send(message)

        try:
            await self.app(scope, receive, noting_status)
        finally:
            status = scope.get(STATUS, 500)
            if scope["type"] == "http" and not (scope["path"] in _POLLED and status == 200):
                self.log.add(_line(scope, status, time.perf_counter() - start))


def _line(scope: Scope, status: int, seconds: float) -> str:
    """Return a request's line. A path is named only by its route, since a client chose the rest."""
    paths = (getattr(route, "path", None) for route in scope["app"].routes)
    route = scope["path"] if scope["path"] in paths else getattr(scope.get("route"), "path", "-")
    method = scope["method"] if scope["method"] in _METHODS else "-"
    client = scope["client"][0] if scope.get("client") else "-"
    details = "".join(f" {name}={value}" for name, value in scope.get(DETAILS, {}).items())
    now = time.strftime("%Y-%m-%dT%H:%M:%S%z")
    return f"{now} {client} {method} {route} {status} {seconds:.3f}s{details}"
