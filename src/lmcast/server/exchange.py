"""Handles one POST request, from reading its body to the end of the answer or a hang-up."""

import asyncio
import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

from msgspec.json import encode
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lmcast.runtime.prompts import require_task
from lmcast.runtime.runner import Runner
from lmcast.server import log
from lmcast.server.apis.base import Body, Completion, Query, Reply
from lmcast.server.apis.pooling import PoolingBody, token_count
from lmcast.server.bodies import SMALL_BODY, require_few_values
from lmcast.server.errors import ApiError, api_error
from lmcast.server.guards import client_keys, error_response
from lmcast.server.jobs import Job, Task, prepare
from lmcast.server.models import ServedModel
from lmcast.server.service import Service
from lmcast.server.streams import Stream

Value = TypeVar("Value")

_CLIENT_CLOSED_REQUEST = 499  # the status that is counted and logged for a client that hung up
_FEW_TOKENS, _FEW_TEXTS = 4096, 8  # a reply with more is written in a thread


class Exchange(Response):
    """An ASGI response that reads a request's body, runs it and sends the answer."""

    def __init__(self, service: Service, kind: type[Body]) -> None:
        super().__init__()
        self._service, self._kind, self._start = service, kind, time.perf_counter()
        self._details: dict[str, object] = {}  # for the log
        self._stream: Stream | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._request, self._send = Request(scope, receive), send
        status = _CLIENT_CLOSED_REQUEST
        try:
            async with self._service.bodies.read(self._request) as data:
                self._is_small = len(data) <= SMALL_BODY
                whole = await self._until_hang_up(await self._for_json(self._parse, data))
            if self._stream:
                await self._stream.end(self._stream.reply.closing())
            else:
                await Response(whole, media_type="application/json")(scope, receive, send)
            status = 200
        except ClientDisconnect:
            pass
        except Exception as cause:
            status = (error := api_error(cause)).status
            self._details |= {"error": error.code} if error.code else {}
            if self._stream and self._stream.has_begun:
                await self._stream.end(self._stream.reply.failure(error))
            else:
                await error_response(error, scope)(scope, receive, send)
        scope[log.STATUS], scope[log.DETAILS] = status, self._details
        if not issubclass(self._kind, Query):
            self._service.metrics.requests.labels(status).inc()

    def _parse(self, data: bytearray) -> Body:
        require_few_values(data)
        body = self._kind.model_validate_json(data)
        data.clear()
        return body

    async def _until_hang_up(self, body: Body) -> bytes:
        """Answer a request, and return any whole reply. A hang-up raises ClientDisconnect."""
        model, adapter = self._service.models.find(body.model, body.needs)
        self._details["model"] = adapter or model.name
        answer = asyncio.create_task(self._answer(body, model, adapter))
        hang_up = asyncio.ensure_future(self._request.receive())  # nothing else follows the body
        try:
            await asyncio.wait([answer, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                return answer.result()
            answer.cancel()
            await asyncio.wait([answer])
            raise ClientDisconnect
        finally:
            answer.cancel()
            hang_up.cancel()

    async def _answer(self, body: Body, model: ServedModel, adapter: str | None) -> bytes:
        if isinstance(body, Query):
            return await self._query(body, model)
        require_task(model.bundle.manifest, body.needs)
        if isinstance(body, PoolingBody):
            return await self._pool(body, model, adapter)
        assert isinstance(body, Completion)
        return await self._run(body, model, adapter)

    async def _pool(self, body: PoolingBody, model: ServedModel, adapter: str | None) -> bytes:
        """Return the reply with the vector or the score of each of a request's texts."""
        service, name = self._service, adapter or model.name
        async with self._using(model) as runner:
            # A reranker's query is repeated for each document, so a short body may be slow too.
            threads = self._threads(False, is_slow=body.needs == "rerank")
            given = runner, adapter, self._cache_salt(body)
            texts = await asyncio.wrap_future(threads.submit(body.requests, *given))
            self._details["prompt"] = tokens = token_count(texts)
            with service.models.loop.watching(runner.engine, texts) as watch:
                await watch.until_done()
            service.metrics.record_texts(tokens, seconds := time.perf_counter() - self._start)
            self._is_small &= len(texts) <= _FEW_TEXTS
            whole = await self._for_json(lambda: encode(body.answer(runner, name, texts, seconds)))
        if body.unloads_model:
            await service.models.unload_if_idle(model)
        return whole

    async def _query(self, body: Query, model: ServedModel) -> bytes:
        async with self._using(model) if body.loads_model else contextlib.nullcontext():
            threads = self._threads(body.has_images, is_slow=False)
            return await asyncio.wrap_future(threads.submit(lambda: encode(body.answer(model))))

    async def _run(self, body: Completion, model: ServedModel, adapter: str | None) -> bytes:
        """Run a request's task. Return its whole reply, or nothing if it has been streamed."""
        body = body.with_defaults(model.own_sampling)
        task = await self._for_json(body.task)
        reply = await self._for_json(body.reply, Job(adapter or model.name))
        if task.prompts and body.stream:
            self._stream = Stream(reply, self._send, self._service.threads.json)
        if task.prompts or not body.unloads_model:  # with no prompt, it only loads or unloads
            alive = self._stream.kept_alive() if self._stream else contextlib.nullcontext()
            async with alive, self._using(model) as runner:
                if task.prompts:
                    threads = self._threads(task.has_images, task.has_grammar)
                    given = runner, task, model.name, adapter, self._cache_salt(body)
                    reply.job = await asyncio.wrap_future(threads.submit(prepare, *given))
                    await self._generate(runner, reply)
        if body.unloads_model:
            await self._service.models.unload_if_idle(model)
        return b"" if self._stream else await self._whole(reply, task)

    async def _generate(self, runner: Runner, reply: Reply) -> None:
        job, stream, service = reply.job, self._stream, self._service
        try:
            streamed = job.generations if stream else ()
            with service.models.loop.watching(runner.engine, job.generations, streamed) as watch:
                if stream:
                    await stream.follow(watch)
                await watch.until_done()
        finally:
            service.metrics.record(job, self._start, time.perf_counter())
            counts = job.prompt_tokens, job.cached_tokens, job.generated_tokens
            self._details |= zip(("prompt", "cached", "generated"), counts, strict=True)

    async def _whole(self, reply: Reply, task: Task) -> bytes:
        self._is_small &= (
            reply.job.generated_tokens <= _FEW_TOKENS and task.sampling.logprobs is None
        )
        return await self._for_json(lambda: encode(reply.whole()))

    async def _for_json(self, work: Callable[..., Value], *given: object) -> Value:
        """Read or write JSON: at once for a small request, and else in a thread."""
        if self._is_small:
            return work(*given)
        return await asyncio.wrap_future(self._service.threads.json.submit(work, *given))

    def _threads(self, has_images: bool, is_slow: bool) -> Executor:
        """Return the threads in which this request's prompt is prepared."""
        threads = self._service.threads
        if has_images:
            return threads.images
        return threads.plain if self._is_small and not is_slow else threads.heavy

    def _using(self, model: ServedModel) -> contextlib.AbstractAsyncContextManager[Runner]:
        """Take a place in a model's queue, or raise a 503 ApiError if that is full."""
        most = self._service.policy.max_queue
        if model.requests >= model.bundle.manifest.settings.batch + most:
            message = f"the queue is full, with the --max-queue of {most}; try again shortly"
            raise ApiError(503, message, "server_overloaded")
        return self._service.models.using(model)

    def _cache_salt(self, body: Body) -> bytes:
        """Return a digest of the API keys and `cache_salt`, which keeps clients' caches apart.

        A key that the client sends counts even if the server requires none.
        """
        parts = client_keys(self._request.headers), body.cache_salt
        digest = hashlib.sha256(json.dumps(parts).encode()).digest()
        return digest if body.cache_prompt else os.urandom(len(digest))
