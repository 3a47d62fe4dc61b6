"""Reads a request's body within limits, so that parsing it takes little time and memory."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from starlette.requests import Request

from lmcast.server.errors import ApiError

# A body up to this many bytes is parsed at once, and does not count against the shared limit.
SMALL_BODY = 1 << 16
# The limits on a body's JSON. A value takes up to a hundred times its text once it is parsed.
MOST_VALUES, MOST_CONTAINERS = 500_000, 50_000
# The requests that are running or waiting may hold this many bodies of the largest size.
_LARGEST_BODIES = 8


@dataclass(eq=False)
class _Body:
    """A body, with the bytes of it that count against the shared limit."""

    deadline: asyncio.Timeout
    counted: int = 0
    is_dropped: bool = False


class Bodies:
    """The bodies that a server holds, each of at most `largest` bytes.

    If they pass their shared limit, those that have been arriving for longest are dropped, so that
    slow clients cannot keep others out.
    """

    def __init__(self, largest: int, seconds: float) -> None:
        self._largest, self._seconds, self._held = largest, seconds, 0
        self._arriving: dict[_Body, None] = {}  # from the oldest

    @contextlib.asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytearray]:
        """Yield a request's body without any byte-order mark, and count it within the block."""
        self._require_size(int(request.headers.get("content-length", 0)))
        data, body = bytearray(), _Body(asyncio.timeout(self._seconds))
        self._arriving[body] = None
        try:
            try:
                async with body.deadline:
                    async for piece in request.stream():
                        data += piece
                        self._require_size(len(data))
                        self._count(body, max(0, len(data) - SMALL_BODY))
            except TimeoutError:
                message = f"the body did not arrive within the limit of {self._seconds:g} seconds"
                late = ApiError(408, f"{message}; send the request again")
                raise self._full() if body.is_dropped else late from None
            finally:
                del self._arriving[body]
            del data[: 3 * data.startswith(b"\xef\xbb\xbf")]
            yield data
        finally:
            self._held -= body.counted

    def _count(self, body: _Body, size: int) -> None:
        """Count a body at its new size, and make room for it or raise a 503 ApiError."""
        self._held, body.counted = self._held + size - body.counted, size
        for old in self._arriving if size else ():
            if self._held <= _LARGEST_BODIES * self._largest:
                return
            if old is body:
                raise self._full()
            if old.counted and not old.deadline.expired():
                self._held, old.counted, old.is_dropped = self._held - old.counted, 0, True
                old.deadline.reschedule(0)

    def _full(self) -> ApiError:
        message = (
            f"the requests in progress hold the limit of {_LARGEST_BODIES * self._largest:,} bytes"
        )
        return ApiError(503, f"{message}; try again shortly", "server_overloaded")

    def _require_size(self, size: int) -> None:
        if size > self._largest:
            message = f"the body is larger than {self._largest:,} bytes"
            raise ApiError(413, f"{message}; send less, or raise --max-body", "body_too_large")


def require_few_values(data: bytes | bytearray) -> None:
    """Raise a 400 ApiError if a JSON text has too many values. Nothing is parsed to tell."""
    if not _excess(*_counts(data)):
        return
    # Count again without what is within strings, in slices between which other threads run.
    text = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    containers = commas = quotes = 0
    for start in range(0, len(text), SMALL_BODY):
        pieces = bytes(text[start : start + SMALL_BODY]).split(b'"')
        more = _counts(b"".join(pieces[quotes % 2 :: 2]))
        containers, commas = containers + more[0], commas + more[1]
        quotes += len(pieces) - 1
        # A key and its value make at most four quotes.
        if found := _excess(containers, max(commas, quotes // 4 - 1)):
            raise ApiError(400, f"the body has more than the limit of {found}", "too_many_values")


def _counts(text: bytes | bytearray) -> tuple[int, int]:
    """Return how many opening brackets a text has, and how many commas."""
    return text.count(b"[") + text.count(b"{"), text.count(b",")


def _excess(containers: int, commas: int) -> str:
    """Return the limit that these counts are past, if any."""
    if containers > MOST_CONTAINERS:
        return f"{MOST_CONTAINERS:,} objects and arrays"
    return f"{MOST_VALUES:,} values" if commas >= MOST_VALUES else ""
