"""Sends a reply as a stream, and keeps that alive while there is nothing to say."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import Executor

from starlette.types import Send

from lmcast.runtime.requests import Piece
from lmcast.server.apis.base import Json, Reply
from lmcast.server.loop import Watch

_KEEP_ALIVE_SECONDS = 2  # a stream that is silent for this long gets its API's idle event
_FEW_PIECES = 256  # the events for more than these are made in a thread
_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class Stream:
    """One streamed response. Its headers and its opening go out with whatever is written first."""

    def __init__(self, reply: Reply, send: Send, threads: Executor) -> None:
        self.reply, self._send, self._threads = reply, send, threads
        self.has_begun, self._last_write = False, time.monotonic()
        self._turn = asyncio.Lock()  # events are numbered as they are made

    async def write(self, events: Callable[[], Iterable[Json]], is_quick: bool = True) -> None:
        """Send some events. Unless they are quick to make, a thread makes them."""
        async with self._turn:
            if not self.has_begun:
                self.has_begun, type = True, self.reply.stream_type.encode()
                headers = [(b"content-type", type), *_HEADERS]
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
                await self._send_body(self._framed(self.reply.opening))
            if is_quick:
                data = self._framed(events)
            else:
                data = await asyncio.wrap_future(self._threads.submit(self._framed, events))
            if data:
                await self._send_body(data)

    async def end(self, events: list[Json]) -> None:
        data = self._framed(lambda: events) + self.reply.stream_end.encode()
        await self._send({"type": "http.response.body", "body": data})

    @contextlib.asynccontextmanager
    async def kept_alive(self) -> AsyncIterator[None]:
        """Within the block, send the API's idle event whenever the stream has been silent."""

        async def repeat() -> None:
            while events := self.reply.keep_alive():
                await asyncio.sleep(self._last_write + _KEEP_ALIVE_SECONDS - time.monotonic())
                if time.monotonic() - self._last_write >= _KEEP_ALIVE_SECONDS:
                    await self.write(events.copy)

        repeating = asyncio.create_task(repeat())
        try:
            yield
        finally:
            repeating.cancel()

    async def follow(self, watch: Watch) -> None:
        """Send the events for each generation's pieces, until all of them have ended."""
        unfinished, ready = dict(enumerate(watch.streamed)), list[tuple[int, Piece]]()

        def events() -> Iterable[Json]:
            return (event for numbered in ready for event in self.reply.events(*numbered))

        while True:
            ready.clear()
            errors = list[Exception]()
            for index, generation in list(unfinished.items()):
                is_done, pieces = generation.done, generation.pieces
                ready += [(index, pieces.popleft()) for _ in range(len(pieces))]
                if generation.error:
                    errors.append(generation.error)
                elif is_done:
                    del unfinished[index]
                    if len(generation.sequence.tokens) == len(generation.prompt.tokens):
                        ready.append((index, Piece("", [], "length")))
            # The first piece of an echo has the log probabilities of the whole prompt.
            is_echo = any(watch.streamed[index].prompt_logprobs for index, _ in ready)
            await self.write(events, is_quick=len(ready) <= _FEW_PIECES and not is_echo)
            if errors:
                raise errors[0]
            if not unfinished:
                return
            await watch.changed.wait()
            watch.changed.clear()

    def _framed(self, events: Callable[[], Iterable[Json]]) -> bytes:
        return "".join(map(self.reply.framed, events())).encode()

    async def _send_body(self, data: bytes) -> None:
        self._last_write = time.monotonic()
        await self._send({"type": "http.response.body", "body": data, "more_body": True})
