"""Ollama's API."""

import contextlib
import hashlib
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from typing import Any, ClassVar, Literal, Self

from pydantic import AliasChoices, Field, model_validator
from pydantic_core import from_json

from lmcast.chat.conversation import Conversation, ToolUse, read_tool_use
from lmcast.chat.dialect import Dialect
from lmcast.chat.infill import Infill
from lmcast.errors import UsageError
from lmcast.runtime.prompts import Prompt
from lmcast.runtime.requests import Piece
from lmcast.runtime.sampling import read_sampling
from lmcast.server.apis.base import (
    EMPTY,
    ApiObject,
    Completion,
    FailFastList,
    Json,
    Query,
    Reply,
    Unsupported,
    call_entry,
    compact,
    image_part,
    schema_format,
    system_messages,
    text_parts,
)
from lmcast.server.errors import ApiError
from lmcast.server.jobs import Job, Task
from lmcast.server.models import ServedModel

# Clients choose their features by this. It is the release of Ollama that added the newest field
# that is honoured here, `logprobs`.
VERSION = "0.12.11"

_NEVER = datetime(2200, 1, 1, tzinfo=UTC).timestamp()  # no model is unloaded for being idle


class Options(ApiObject):
    """The sampling options, with Ollama's defaults. Those for loading a model are ignored."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.9
    min_p: float = 0
    repeat_penalty: float = 1
    repeat_last_n: int = 64
    presence_penalty: float = 0
    frequency_penalty: float = 0
    seed: int = -1
    num_predict: int = -1
    stop: FailFastList[str] = []


class Request(Completion):
    """The fields that /api/chat and /api/generate share."""

    stream: bool = True
    options: Options = Options()
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | str | None = None
    keep_alive: float | str | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)

    @property
    def unloads_model(self) -> bool:
        return asks_to_unload(self.keep_alive)

    def with_defaults(self, defaults: Mapping[str, object]) -> Self:
        return self.model_copy(update={"options": self.options.with_defaults(defaults)})

    def task_for(self, *prompts: Prompt) -> Task:
        """Return the task for one prompt or, if the request only loads the model, for none."""
        options, format = self.options, self.format
        any_object = {"type": "json_object"} if format == "json" else None
        sampling = options.model_dump(exclude={"num_predict"}) | {
            "max_tokens": options.num_predict if options.num_predict > 0 else None,
            "temperature": max(0, options.temperature),
            "top_k": max(0, options.top_k),
            "repeat_penalty": options.repeat_penalty or 1,
            "seed": None if options.seed == -1 else options.seed,
            "stop": list(filter(None, options.stop)),
            "logprobs": self.top_logprobs if self.logprobs else None,
            "response_format": schema_format(format) if isinstance(format, dict) else any_object,
        }
        return Task(prompts, read_sampling(sampling))

    def conversation(self, messages: list[Json], use: ToolUse) -> Conversation:
        """Return a conversation. As in Ollama, a last message of the assistant's is continued."""
        effort = (
            {False: "none", True: None}[self.think] if isinstance(self.think, bool) else self.think
        )
        variables = {"enable_thinking": True} if self.think is True else {}
        continues = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return Conversation(messages, use, variables, effort, continues)


class CalledFunction(ApiObject):
    """The function and the arguments of an earlier tool call."""

    name: str
    arguments: dict[str, Any] | str = {}


class ToolCall(ApiObject):
    """A tool call in an earlier message of the assistant."""

    id: str = ""
    function: CalledFunction


class Message(ApiObject):
    """One message of a conversation."""

    role: str = Field(pattern="(?i)^(system|developer|user|assistant|tool)$")
    content: str = ""
    thinking: str = ""
    images: FailFastList[str] = []
    tool_calls: FailFastList[ToolCall] = []
    tool_name: str = ""
    tool_call_id: str = ""

    def plain(self) -> Json:
        optional = {
            "name": self.tool_name,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.thinking,
            "tool_calls": [
                call_entry(call.id, call.function.name, call.function.arguments)
                for call in self.tool_calls
            ],
        }
        message = {"role": self.role.lower(), "content": _content(self.content, self.images)}
        return message | {name: value for name, value in optional.items() if value}


def _content(text: str, images: list[str]) -> list[Json]:
    """Return the parts of a text with images, which are in bare base64."""
    urls = (data if data.startswith("data:") else f"data:;base64,{data}" for data in images)
    return [*map(image_part, urls), *text_parts(text)]


class ChatBody(Request):
    """The body of a request to /api/chat."""

    messages: FailFastList[Message] = []
    tools: list[Any] = []

    def task(self) -> Task:
        if not (messages := [message.plain() for message in self.messages]):
            return self.task_for()
        return self.task_for(self.conversation(messages, read_tool_use(self.tools)))

    def reply(self, job: Job) -> Reply:
        return OllamaReply(job, self)


class GenerateBody(Request):
    """The body of a request to /api/generate."""

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: FailFastList[str] = []
    raw: bool = False

    unsupported: ClassVar[Unsupported] = {"template": EMPTY, "context": EMPTY}

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if (self.raw or self.suffix) and self.images:
            raise ValueError("images need the chat template; leave out raw and suffix")
        if self.raw and self.system:
            raise ValueError("a raw prompt has no system message; leave one of them out")
        return self

    def task(self) -> Task:
        if not (self.prompt or self.suffix or self.images):
            return self.task_for()
        if self.raw or self.suffix:
            return self.task_for(self.prompt if self.raw else Infill(self.prompt, self.suffix))
        messages = system_messages(self.system)
        messages.append({"role": "user", "content": _content(self.prompt, self.images)})
        return self.task_for(self.conversation(messages, ToolUse()))

    def reply(self, job: Job) -> Reply:
        return OllamaReply(job, self)


class OllamaReply(Reply):
    """An answer as lines of JSON. A call is sent whole, and not at all if it was cut off."""

    stream_type = "application/x-ndjson"

    def __init__(self, job: Job, body: Request) -> None:
        super().__init__(job)
        self._body, self._reason = body, "unload" if body.unloads_model else "load"
        self._calls: dict[int, tuple[str, str]] = {}  # the name and arguments of those not yet sent

    def framed(self, event: Json) -> str:
        return compact(event) + "\n"

    def events(self, index: int, piece: Piece) -> list[Json]:
        calls = self._finished_calls(piece)
        return [self._line(piece, calls)] if piece.text or piece.reasoning or calls else []

    def closing(self) -> list[Json]:
        return [self._line(Piece("", []), []) | self._ending()]

    def failure(self, error: ApiError) -> list[Json]:
        return [error_body(error)]

    def whole(self) -> Json:
        piece = self.whole_piece() if self.job.generations else Piece("", [])
        return self._line(piece, self._finished_calls(piece)) | self._ending()

    def _finished_calls(self, piece: Piece) -> list[Json]:
        self._reason, finished = piece.finish_reason or self._reason, []
        for call in piece.tool_calls:
            _, before = self._calls.get(call.index, ("", ""))
            self._calls[call.index] = call.name, before + call.arguments
        for index in list(self._calls)[: None if piece.finish_reason else -1]:
            name, arguments = self._calls.pop(index)
            with contextlib.suppress(ValueError):
                function = {"index": index, "name": name, "arguments": from_json(arguments)}
                finished.append({"id": self.job.new_id("call_"), "function": function})
        return finished

    def _line(self, piece: Piece, calls: list[Json]) -> Json:
        optional = {"thinking": piece.reasoning, "tool_calls": calls}
        more = {name: value for name, value in optional.items() if value}
        line: Json = {"model": self.job.model, "created_at": _timestamp(time.time())}
        if isinstance(self._body, ChatBody):
            line["message"] = {"role": "assistant", "content": piece.text, **more}
        else:
            line |= {"response": piece.text, **more}
        if piece.text_logprobs:
            line["logprobs"] = self.logprob_entries(piece)
        return line | {"done": False}

    def _ending(self) -> Json:
        """Return the fields of the last line. Its times are in nanoseconds."""
        job, end = self.job, time.perf_counter()
        ending = {"done": True, "done_reason": self._reason}
        if not job.generations:
            return ending
        first = job.generations[0].first_token_time or end
        seconds = {"total": end - job.start, "prompt_eval": first - job.start, "eval": end - first}
        times = {f"{name}_duration": round(value * 1e9) for name, value in seconds.items()}
        counts = {"prompt_eval_count": job.prompt_tokens, "eval_count": job.generated_tokens}
        return ending | counts | times | {"load_duration": 0}


class ShowBody(Query):
    """The body of a request to /api/show."""

    loads_model = False
    model: str = Field(validation_alias=AliasChoices("model", "name"))

    def answer(self, model: ServedModel) -> Json:
        manifest, (template, capabilities) = model.bundle.manifest, _described(model)
        family = manifest.source.family
        facts = {"general.architecture": family, f"{family}.embedding_length": manifest.width}
        facts[f"{family}.context_length"] = manifest.settings.context
        if manifest.parameters:
            facts["general.parameter_count"] = manifest.parameters.total
        return {
            "modified_at": _timestamp(model.created),
            "template": template,
            "details": _details(model),
            "model_info": facts,
            "capabilities": capabilities,
        }


@cache
def _described(model: ServedModel) -> tuple[str, list[str]]:
    """Return a model's chat template and its capabilities, without loading its weights."""
    tokenizer, manifest, template = model.bundle.tokenizer(), model.bundle.manifest, ""
    if manifest.pooling:
        return template, ["embedding" if manifest.task == "embed" else "rerank"]
    can = {"completion": True, "vision": bool(manifest.images)}
    if tokenizer and tokenizer.template:
        dialect = Dialect(tokenizer, manifest.end_tokens, bool(manifest.images))
        can |= {"tools": True, "thinking": bool(dialect.thought_marks)}
        template = tokenizer.template.source
    with contextlib.suppress(UsageError):
        can["insert"] = bool(tokenizer and Infill("", "").text(tokenizer))
    return template, list(filter(can.get, can))


def asks_to_unload(keep_alive: float | str | None) -> bool:
    """Return whether a request's `keep_alive` is a duration of zero."""
    return bool(re.fullmatch(r"0+(\.0+)?(ms|s|m|h)?", str(keep_alive)))


def model_entry(name: str, model: ServedModel) -> Json:
    """Return the entry in /api/tags for a model, or for one of its adapters."""
    files = model.bundle.manifest.files
    return {
        "name": name,
        "model": name,
        "modified_at": _timestamp(model.created),
        "size": sum(file.size for file in files.values()),
        "digest": hashlib.sha256(
            repr([name, *(f.xxh3 for f in files.values())]).encode()
        ).hexdigest(),
        "details": _details(model),
    }


def loaded_entry(model: ServedModel) -> Json:
    """Return a model's entry in /api/ps."""
    manifest = model.bundle.manifest
    return model_entry(model.name, model) | {
        "size": model.size,
        "size_vram": sum(manifest.device.buffers.values()) if manifest.device else 0,
        "context_length": manifest.settings.context,
        "expires_at": _timestamp(_NEVER),
    }


def error_body(error: ApiError) -> Json:
    return {"error": str(error)}


def _details(model: ServedModel) -> Json:
    manifest = model.bundle.manifest
    count = manifest.parameters.total if manifest.parameters else None
    size = "" if not count else f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"
    return {
        "parent_model": "",
        "format": "lmcast",
        "family": manifest.source.family,
        "families": [manifest.source.family],
        "parameter_size": size,
        "quantization_level": manifest.settings.quant,
    }


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")
