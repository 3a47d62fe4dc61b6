"""Reads a request's body within limits, so that parsing it takes little time and memory."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.requests import Request

from lmcast.server.errors import ApiError

# A body up to this many bytes is parsed at once, and does not count against the shared limit.
SMALL_BODY = 1 << 16
# The limits on a body's JSON. A value takes up to a hundred times its text once it is parsed.
MOST_VALUES, MOST_CONTAINERS = 500_000, 50_000
# The requests that are running or waiting may hold this many bodies of the largest size.
_LARGEST_BODIES = 8


class Bodies:
    """The bodies that a server holds, each of at most `largest` bytes."""

    def __init__(self, largest: int, seconds: float) -> None:
        self._largest, self._seconds, self._held = largest, seconds, 0

    @contextlib.asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytearray]:
        """Yield a request's body without any byte-order mark, and count it within the block."""
        data, counted, limit = bytearray(), 0, _LARGEST_BODIES * self._largest
        self._require_size(int(request.headers.get("content-length", 0)))
        try:
            try:
                async with asyncio.timeout(self._seconds):
                    async for piece in request.stream():
                        data += piece
                        self._require_size(len(data))
                        more = max(0, len(data) - SMALL_BODY) - counted
                        self._held, counted = self._held + more, counted + more
                        if more and self._held > limit:
                            message = f"the requests in progress hold the limit of {limit:,} bytes"
                            raise ApiError(
                                503, f"{message}; try again shortly", "server_overloaded"
                            )
            except TimeoutError:
                message = f"the body did not arrive within the limit of {self._seconds:g} seconds"
                raise ApiError(408, f"{message}; send the request again") from None
            del data[: 3 * data.startswith(b"\xef\xbb\xbf")]
            yield data
        finally:
            self._held -= counted

    def _require_size(self, size: int) -> None:
        if size > self._largest:
            message = f"the body is larger than {self._largest:,} bytes"
            raise ApiError(413, f"{message}; send less, or raise --max-body", "body_too_large")


def require_few_values(data: bytes | bytearray) -> None:
    """Raise a 400 ApiError if a JSON text has too many values. Nothing is parsed to tell."""

    def excess(text: bytes | bytearray) -> str:
        if text.count(b"[") + text.count(b"{") > MOST_CONTAINERS:
            return f"{MOST_CONTAINERS:,} objects and arrays"
        return f"{MOST_VALUES:,} values" if text.count(b",") >= MOST_VALUES else ""

    if not excess(data):
        return
    # Leave out what is within strings. A key and its value make at most four quotes.
    pieces = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    is_flooded = pieces.count(b'"') > 4 * MOST_VALUES
    found = f"{MOST_VALUES:,} values" if is_flooded else excess(b"".join(pieces.split(b'"')[::2]))
    if found:
        raise ApiError(400, f"the body has more than the limit of {found}", "too_many_values")
