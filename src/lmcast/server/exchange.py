"""Handles one POST request, from reading its body to the end of the answer or a hang-up."""

import asyncio
import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable
from typing import TypeVar

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from lmcast.runtime.requests import Piece
from lmcast.runtime.runner import Runner
from lmcast.server import log
from lmcast.server.apis.base import Body, Completion, Json, Query, Reply
from lmcast.server.errors import ApiError, api_error
from lmcast.server.guards import client_keys, error_response
from lmcast.server.jobs import Job, Task, prepare
from lmcast.server.loop import Watch
from lmcast.server.models import ServedModel
from lmcast.server.service import Service

Value = TypeVar("Value")

_CLIENT_CLOSED_REQUEST = 499  # the status that is counted and logged for a client that hung up
_SMALL_BODY = 1 << 16  # bytes; a larger body is parsed in a thread, so as not to stall streams
_KEEP_ALIVE_SECONDS = 2  # a stream that is silent for this long gets its API's idle event
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class Exchange(Response):
    """An ASGI response that reads a request's body, runs it and sends the answer."""

    def __init__(self, service: Service, kind: type[Body]) -> None:
        super().__init__()
        self._service, self._kind, self._policy = service, kind, service.policy
        self._start, self._details = time.perf_counter(), dict[str, object]()
        self._streamed: Reply | None = None  # the reply, once its stream has begun

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._asgi, status = (scope, receive, send), _CLIENT_CLOSED_REQUEST
        try:
            data = await self._body(Request(scope, receive))
            self._is_small = len(data) <= _SMALL_BODY
            status = await self._admit(await self._parsing(self._kind.model_validate_json, data))
        except ClientDisconnect:
            pass
        except Exception as cause:
            status = (error := api_error(cause)).status
            self._details |= {"error": error.code} if error.code else {}
            if self._streamed:
                await self._send_events(self._streamed.failure(error), is_last=True)
            else:
                await error_response(error, scope)(scope, receive, send)
        scope[log.STATUS], scope[log.DETAILS] = status, self._details
        if issubclass(self._kind, Completion):
            self._service.metrics.requests.labels(status).inc()

    async def _parsing(self, work: Callable[..., Value], *arguments: object) -> Value:
        """Do work whose time grows with the body, in a thread unless that is small."""
        return work(*arguments) if self._is_small else await asyncio.to_thread(work, *arguments)

    async def _body(self, request: Request) -> bytes:
        """Read the body within the limits on its size and time, and drop a byte-order mark."""
        limit, data = self._policy.max_body, bytearray()
        message = f"the body is larger than {limit:,} bytes; send less, or raise --max-body"
        too_large = ApiError(413, message, "body_too_large")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(self._policy.timeout):
                async for piece in request.stream():
                    data += piece
                    if len(data) > limit:
                        raise too_large
        except TimeoutError:
            raise ApiError(408, "the body did not arrive in time; send the request again") from None
        return bytes(data.removeprefix(b"\xef\xbb\xbf"))

    async def _admit(self, body: Body) -> int:
        """Answer a request until its client hangs up, and return the status."""
        model, adapter = self._service.models.find(body.model)
        self._details["model"] = adapter or model.name
        answer = asyncio.create_task(self._answer(body, model, adapter))
        hang_up = asyncio.ensure_future(self._asgi[1]())  # only a hang-up can follow the body
        try:
            await asyncio.wait([answer, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                answer.cancel()
                await asyncio.wait([answer])
                return _CLIENT_CLOSED_REQUEST
            reply = answer.result()
        finally:
            answer.cancel()
            hang_up.cancel()
        if isinstance(body, Completion) and body.unloads_model:
            await self._service.models.unload_if_idle(model)
        if self._streamed:
            await self._send_events(reply, is_last=True)
        else:
            await JSONResponse(reply[0])(*self._asgi)
        return 200

    async def _answer(self, body: Body, model: ServedModel, adapter: str | None) -> list[Json]:
        """Run a request, and return the last events of its stream, or else its one JSON object."""
        service = self._service
        if isinstance(body, Query):
            async with self._using(model) if body.loads_model else contextlib.nullcontext():
                return [await asyncio.wrap_future(service.text_threads.submit(body.answer, model))]
        assert isinstance(body, Completion)
        task = await self._parsing(body.task)
        if not task.prompts:  # the request only loads or unloads the model
            async with contextlib.nullcontext() if body.unloads_model else self._using(model):
                return [body.reply(Job(adapter or model.name)).whole()]
        async with self._using(model) as runner:
            job = await self._job(runner, task, body, model, adapter)
            reply, loop = body.reply(job), service.models.loop
            try:
                with loop.watching(runner.engine, job.generations, body.stream) as watch:
                    if body.stream:
                        await self._stream(watch, reply)
                    while not watch.is_done:
                        await watch.changed.wait()
                        watch.changed.clear()
            finally:
                service.metrics.record(job, self._start, time.perf_counter())
                counts = job.prompt_tokens, job.cached_tokens, job.generated_tokens
                self._details |= zip(("prompt", "cached", "generated"), counts, strict=True)
            return reply.closing() if body.stream else [reply.whole()]

    def _using(self, model: ServedModel) -> contextlib.AbstractAsyncContextManager[Runner]:
        """Take a place in a model's queue, or raise a 503 ApiError if that is full."""
        if model.requests >= model.bundle.manifest.settings.batch + self._policy.max_queue:
            raise ApiError(503, "the queue is full; try again shortly", "server_overloaded")
        return self._service.models.using(model)

    async def _job(
        self, runner: Runner, task: Task, body: Completion, model: ServedModel, adapter: str | None
    ) -> Job:
        """Prepare a request's generations in a worker thread."""
        service, salt = self._service, self._cache_salt(body)
        threads = service.image_threads if task.has_images else service.text_threads
        prepared = threads.submit(prepare, runner, task, model.name, adapter, salt)
        return await asyncio.wrap_future(prepared)

    def _cache_salt(self, body: Completion) -> bytes:
        """Return a digest of the API keys and `cache_salt`, which keeps clients' caches apart.

        A key that the client sends counts even if the server requires none.
        """
        parts = client_keys(Headers(scope=self._asgi[0])), body.cache_salt
        digest = hashlib.sha256(json.dumps(parts).encode()).digest()
        return digest if body.cache_prompt else os.urandom(len(digest))

    async def _stream(self, watch: Watch, reply: Reply) -> None:
        """Send the events for each generation's pieces, until all of them have ended."""
        headers = [(b"content-type", reply.stream_type.encode()), *_STREAM_HEADERS]
        self._streamed, unfinished = reply, dict(enumerate(watch.generations))
        await self._asgi[2]({"type": "http.response.start", "status": 200, "headers": headers})
        events, last_write = reply.opening(), time.monotonic()
        while True:
            for index, generation in list(unfinished.items()):
                is_done = generation.done
                while generation.pieces:
                    events += reply.events(index, generation.pieces.popleft())
                if generation.error:
                    await self._send_events(events)
                    raise generation.error
                if is_done:
                    del unfinished[index]
                    if len(generation.sequence.tokens) == len(generation.prompt.tokens):
                        events += reply.events(index, Piece("", [], "length"))
            is_silent = time.monotonic() - last_write >= _KEEP_ALIVE_SECONDS
            if events := events or (reply.keep_alive() if is_silent else []):
                await self._send_events(events)
                events, last_write = [], time.monotonic()
            if not unfinished:
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                    await watch.changed.wait()
            watch.changed.clear()

    async def _send_events(self, events: list[Json], is_last: bool = False) -> None:
        assert self._streamed
        text = "".join(map(self._streamed.framed, events)) + self._streamed.stream_end * is_last
        message = {"type": "http.response.body", "body": text.encode(), "more_body": not is_last}
        await self._asgi[2](message)
