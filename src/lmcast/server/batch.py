"""Answers a file of requests with no HTTP, in the form of OpenAI's Batch API."""

import hashlib
import json
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lmcast.errors import UsageError
from lmcast.runtime.runner import Runner
from lmcast.server.apis import POST_ROUTES
from lmcast.server.apis.base import Completion, Json, Reply, compact, system_messages
from lmcast.server.errors import api_error
from lmcast.server.jobs import prepare
from lmcast.server.models import ServedModel

ID_PREFIX = "batch_req_"

_CHAT, _TEXT = "/v1/chat/completions", "/v1/completions"
# The routes that a row may name, each with its fields for the most tokens in an answer.
_LIMIT_FIELDS = {
    _CHAT: ("max_tokens", "max_completion_tokens"),
    _TEXT: ("max_tokens",),
    "/v1/responses": ("max_output_tokens",),
    "/v1/messages": ("max_tokens",),
}


@dataclass(frozen=True)
class Defaults:
    """What the command line says of the rows that do not say it themselves."""

    seed: int = 0
    max_tokens: int | None = None
    fields: Mapping[str, object] | None = None  # of a request's body, such as `temperature`
    system: str | None = None  # for a plain prompt
    is_raw: bool = False  # whether a plain prompt is continued as it is, with no chat template


@dataclass(frozen=True)
class Row:
    """One line of the input: a request, or the `fault` that keeps it from being one."""

    line: int
    custom_id: Any
    id: str  # a digest of all that shapes its answer
    url: str = ""
    body: Json | None = None
    fault: str = ""


def read_rows(text: str, is_plain: bool, defaults: Defaults, model: str) -> list[Row]:
    """Return the rows of a file, for the model that has some identity.

    The file is JSON Lines if any line is a JSON object or string, unless it `is_plain`. Otherwise
    each line is a prompt.
    """
    if not is_plain and "\n" in text.strip() and isinstance(_parsed(text), list | dict):
        raise UsageError(
            "the requests are one JSON value on many lines; put each on a line of its own"
        )
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    values = {number: line if is_plain else _parsed(line) for number, line in lines.items()}
    if not any(isinstance(value, dict | str) for value in values.values()):
        values = dict(lines)
    rows, first_lines = [], dict[str, int]()
    for number, value in values.items():
        given = value.get("custom_id", value.get("id")) if isinstance(value, dict) else None
        custom_id = given if isinstance(given, str | int) else f"line-{number}"
        try:
            if (first := first_lines.setdefault(str(custom_id), number)) != number:
                raise UsageError(f"the id {custom_id!r:.80} is already that of line {first}")
            url, body = _request(value, defaults)
        except UsageError as error:
            rows.append(Row(number, custom_id, _id(number, lines[number]), fault=str(error)))
        else:
            seed = _digest(defaults.seed, str(custom_id))[:7]
            body["seed"] = int.from_bytes(seed) if body.get("seed") in (None, -1) else body["seed"]
            rows.append(Row(number, custom_id, _id(model, custom_id, url, body), url, body))
    return rows


def _parsed(line: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as cause:
        return UsageError(f"it is not valid JSON: {getattr(cause, 'msg', cause)}")


def _request(value: Any, defaults: Defaults) -> tuple[str, Json]:
    """Return the route and the body for a line's value, with the defaults filled in."""
    match value:
        case UsageError():
            raise value
        case {"body": dict(body)}:
            url = value.get("url") or (_CHAT if "messages" in body else _TEXT)
            if url not in list(_LIMIT_FIELDS) or value.get("method", "POST") != "POST":
                raise UsageError(f"it must be a POST to one of {', '.join(_LIMIT_FIELDS)}")
        case {"messages": _}:
            url, body = _CHAT, dict(value)
        case str(prompt) | {"prompt": str(prompt)}:
            url, body = _CHAT, dict(value) if isinstance(value, dict) else {}
            system = system_messages(defaults.system)
            if defaults.is_raw:
                url, body = (
                    _TEXT,
                    {"max_tokens": defaults.max_tokens or -1, **body, "prompt": prompt},
                )
            else:
                body["messages"] = [*system, {"role": "user", "content": prompt}]
        case _:
            raise UsageError('it must be a text, or an object with "body", "messages" or "prompt"')
    given = {name: field for name, field in body.items() if field is not None}
    if defaults.max_tokens and not given.keys() & _LIMIT_FIELDS[url]:
        given[_LIMIT_FIELDS[url][0]] = defaults.max_tokens
    return url, {**(defaults.fields or {}), **given, "stream": False}


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(json.dumps(parts).encode()).digest()


def _id(*parts: object) -> str:
    return ID_PREFIX + _digest(*parts)[:16].hex()


def answer_rows(model: ServedModel, rows: Iterable[Row]) -> Iterator[Json]:
    """Yield each row's result as soon as it is ready. Rows wait in the engine, so no slot idles."""
    runner = model.runner
    assert runner
    waiting, running = iter(rows), dict[int, tuple[Row, Reply]]()
    while True:
        while len(running) < 2 * runner.manifest.settings.batch and (row := next(waiting, None)):
            try:
                reply = _started(row, runner, model.name)
            except Exception as error:  # no row may end the batch
                yield _failure(row, error)
            else:
                running[row.line] = row, reply
        if not running:
            return
        runner.engine.step()
        for row, reply in list(running.values()):
            if all(generation.done for generation in reply.job.generations):
                del running[row.line]
                errors = filter(None, (generation.error for generation in reply.job.generations))
                yield (
                    _failure(row, fault) if (fault := next(errors, None)) else _success(row, reply)
                )


def _started(row: Row, runner: Runner, name: str) -> Reply:
    """Add a row's generations to the engine. Its `model` counts only if it names an adapter."""
    if row.fault:
        raise UsageError(row.fault)
    body = POST_ROUTES[row.url].model_validate_json(compact(row.body))
    assert isinstance(body, Completion)
    adapter = body.model if body.model in runner.manifest.settings.lora else None
    job = prepare(runner, body.with_defaults(runner.own_sampling).task(), name, adapter, b"")
    for generation in job.generations:
        runner.engine.add(generation)
    return body.reply(replace(job, ids=random.Random(row.id)))


def _success(row: Row, reply: Reply) -> Json:
    response = {"status_code": 200, "request_id": row.id, "body": reply.whole()}
    return {"id": row.id, "custom_id": row.custom_id, "response": response, "error": None}


def _failure(row: Row, cause: Exception) -> Json:
    refusal = api_error(cause)
    error = {
        "code": refusal.code or "invalid_request",
        "message": f"line {row.line}: {refusal}",
        "param": refusal.param,
        "line": row.line,
    }
    return {"id": row.id, "custom_id": row.custom_id, "response": None, "error": error}
