"""Anthropic's Messages API."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, ClassVar, Literal

from pydantic import Field
from pydantic_core import from_json

from lmcast.chat.conversation import Conversation, read_tool_use
from lmcast.errors import OptionError
from lmcast.runtime.sampling import Sampling
from lmcast.server.apis.base import (
    EMPTY,
    ApiObject,
    FailFastList,
    Json,
    Query,
    Reply,
    Unsupported,
    call_entry,
    function_entry,
    image_part,
    schema_format,
    system_messages,
    text_part,
    text_parts,
)
from lmcast.server.apis.blocks import Block, BlockReply
from lmcast.server.apis.llama_cpp import token_limit
from lmcast.server.apis.sampled import Sampled
from lmcast.server.errors import ApiError
from lmcast.server.jobs import Job, Task, for_runtime
from lmcast.server.models import ServedModel

# Claude Code begins its system prompt with this. It changes with every request, and so would keep
# all that follows from being found in the prefix cache.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:(?: *[\w-]+=[^;\n]*;?)*\s*")

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
# Some clients send back only a thought that has a signature. This one vouches for nothing.
_SIGNATURE = "unsigned"


class Source(ApiObject):
    """The data of an image or a document."""

    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""


class ContentBlock(ApiObject):
    """A block in a message's content. Its `type` says which of the other fields it has."""

    type: str
    text: str = ""
    thinking: str = ""
    source: Source | str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    tool_name: str = ""
    content: "str | FailFastList[ContentBlock] | dict[str, Any]" = ""
    is_error: bool = False
    title: str = ""
    context: str = ""

    def parts(self) -> list[Json]:
        """Return the text and images in a block that is no thought, call or result."""
        match self.type, self.source:
            case "text", _:
                return [text_part(self.text)]
            case "image", Source(type="base64", media_type=media_type, data=data):
                return [image_part(f"data:{media_type};base64,{data}")]
            case "image", Source(type="url", url=url):
                return [image_part(url)]
            case "document", Source(type="text", data=text):
                return text_parts(self.title, self.context, text)
            case "search_result", str(origin):
                return text_parts(self.title, origin) + _parts(self.content)
            case "tool_reference", _:
                return [text_part(f"The tool {self.tool_name} can be called.")]
            case kind, _ if kind in ("redacted_thinking", "server_tool_use"):
                return []
            case kind, _ if kind.endswith("_tool_result"):  # of a tool that Anthropic hosts
                return []
        reason = f"a block of the type {self.type!r:.80} is not supported; send text or images"
        raise OptionError("messages", reason)


def _parts(content: object) -> list[Json]:
    if isinstance(content, list):
        return [part for block in content for part in block.parts()]
    if not isinstance(content, str):
        raise OptionError("messages", "a block's content must be a text or a list of blocks")
    return [text_part(content)]


class Message(ApiObject):
    """One message of a conversation."""

    role: Literal["user", "assistant", "system"]
    content: str | FailFastList[ContentBlock]

    def plain(self) -> Iterator[Json]:
        """Yield a message for each tool's result, and then one for the rest."""
        if isinstance(self.content, str):
            yield {"role": self.role, "content": self.content}
            return
        parts, calls, thought, has_results = list[Json](), list[Json](), "", False
        for block in self.content:
            if block.type == "tool_result":
                content, has_results = _parts(block.content), True
                if block.is_error:
                    content.insert(0, text_part("Error:"))
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
            elif block.type == "tool_use":
                calls.append(call_entry(block.id, block.name, block.input))
            elif block.type == "thinking":
                thought += block.thinking
            else:
                parts += block.parts()
        if parts or not has_results:
            more = {"tool_calls": calls, "reasoning_content": thought}
            yield {"role": self.role, "content": parts} | {k: v for k, v in more.items() if v}


class Tool(ApiObject):
    """An entry in `tools`. One with another type is Anthropic's own, and has no schema."""

    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class ToolChoice(ApiObject):
    """Whether the answer may call tools, must call any, or must call the one with a `name`."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(ApiObject):
    """Whether the model thinks, and for how many tokens."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)


class OutputFormat(ApiObject):
    """The JSON schema that the answer must fit."""

    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(ApiObject):
    """How hard the model thinks, and the form of its answer."""

    effort: str | None = None
    format: OutputFormat | None = None


class PromptFields(ApiObject):
    """The fields that make the prompt."""

    messages: FailFastList[Message] = Field(min_length=1)
    system: str | FailFastList[ContentBlock] = ""
    tools: FailFastList[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = {}

    def conversation(self) -> Conversation:
        system = list[Json]()
        for part in _parts(self.system):
            system += text_parts(_BILLING.sub("", part["text"])) if "text" in part else [part]
        messages = system_messages(system)
        messages += _with_last_turn_joined([m for each in self.messages for m in each.plain()])
        tools = [
            function_entry(
                name=t.name, description=t.description, parameters=t.input_schema, strict=t.strict
            )
            for t in self.tools
            if t.type == "custom"
        ]
        choice, effort, variables = self.tool_choice, self.output_config.effort, {}
        modes = {"any": "required", "tool": function_entry(name=choice.name)}
        if self.thinking and self.thinking.type == "disabled":
            effort = "none"
        elif self.thinking:
            variables = {"enable_thinking": True}
        mode, is_parallel = (
            modes.get(choice.type, choice.type),
            not choice.disable_parallel_tool_use,
        )
        continues = messages[-1]["role"] == "assistant"
        use = read_tool_use(tools, mode, is_parallel)
        return Conversation(messages, use, variables | self.chat_template_kwargs, effort, continues)


def _with_last_turn_joined(messages: list[Json]) -> list[Json]:
    """Join the assistant's messages at the end, which are one turn that the answer continues."""
    while len(messages) > 1 and messages[-2]["role"] == messages[-1]["role"] == "assistant":
        last, before = messages.pop(), messages.pop()
        contents = (message["content"] for message in (before, last))
        parts = [p for c in contents for p in ([text_part(c)] if isinstance(c, str) else c)]
        messages.append(before | last | {"content": parts})
    return messages


class CountBody(PromptFields, Query):
    """The body of a request to /v1/messages/count_tokens."""

    @property
    def has_images(self) -> bool:
        blocks = [b for m in self.messages if isinstance(m.content, list) for b in m.content]
        inner = (b for block in blocks if isinstance(block.content, list) for b in block.content)
        return any(block.type == "image" for block in (*blocks, *inner))

    def answer(self, model: ServedModel) -> Json:
        (prompt,) = Task([self.conversation()], Sampling()).prompts  # it checks the limits
        with token_limit(model) as limit:
            return {"input_tokens": len(model.prompts.encode(for_runtime(prompt), limit).tokens)}


class MessageBody(PromptFields, Sampled):
    """The body of a request to /v1/messages."""

    max_tokens: int = Field(ge=-1)
    stop_sequences: FailFastList[str] = []
    output_format: OutputFormat | None = None  # the older place of `output_config.format`

    unsupported: ClassVar[Unsupported] = Sampled.unsupported | {"mcp_servers": EMPTY}

    def task(self) -> Task:
        format = self.output_config.format or self.output_format
        sampling = self.sampling(
            self.max_tokens,
            stop=list(filter(None, self.stop_sequences)) or None,
            response_format=format and schema_format(format.json_schema),
            reasoning_budget=self.thinking and self.thinking.budget_tokens,
        )
        return Task([self.conversation()], sampling)

    def reply(self, job: Job) -> Reply:
        return MessageReply(job)


class MessageReply(BlockReply):
    """The assistant's message."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._head = {"id": job.new_id("msg_"), "type": "message", "role": "assistant"}
        self._head["model"] = job.model

    def opening(self) -> list[Json]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = {"input_tokens": self.job.prompt_tokens, "output_tokens": 0}
        return [{"type": "message_start", "message": self._head | empty | {"usage": usage}}]

    def keep_alive(self) -> list[Json]:
        return [{"type": "ping"}]

    def opened(self, block: Block) -> list[Json]:
        start = _content(block) | ({"signature": ""} if block.kind == "thought" else {})
        return [{"type": "content_block_start", "index": block.index, "content_block": start}]

    def grown(self, block: Block, text: str, logprobs: list[Json]) -> list[Json]:
        deltas = {
            "thought": {"type": "thinking_delta", "thinking": text},
            "text": {"type": "text_delta", "text": text},
            "call": {"type": "input_json_delta", "partial_json": text},
        }
        return [_delta(block, deltas[block.kind])]

    def closed(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind != "thought":
            return [stop]
        return [_delta(block, {"type": "signature_delta", "signature": _SIGNATURE}), stop]

    def closing(self) -> list[Json]:
        last = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return [last, {"type": "message_stop"}]

    def failure(self, error: ApiError) -> list[Json]:
        return [error_body(error)]

    def finished(self) -> Json:
        content = list(map(_content, self.blocks))
        return self._head | {"content": content, **self._stop(), "usage": self._usage()}

    def _stop(self) -> Json:
        decoder = self.job.generations[0].decoder
        found = decoder.stop_string if decoder else None
        reasons = {
            "stop_sequence": found,
            "max_tokens": self.is_cut_off,
            "tool_use": self.blocks[-1].kind == "call",
            "end_turn": True,
        }
        return {"stop_reason": next(filter(reasons.get, reasons)), "stop_sequence": found}

    def _usage(self) -> Json:
        """Return the token counts. Here, the input tokens are only those that were not cached."""
        job = self.job
        return {
            "input_tokens": job.prompt_tokens - job.cached_tokens,
            "cache_read_input_tokens": job.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": job.generated_tokens,
        }


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _content(block: Block) -> Json:
    if block.kind == "thought":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    if block.kind == "text":
        return text_part(block.text)
    try:
        arguments = from_json(block.text, allow_partial=True)  # a call may have been cut off
    except ValueError:
        arguments = {}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}


def error_body(error: ApiError) -> Json:
    type = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": type, "message": str(error)}}


def model_entry(name: str, model: ServedModel) -> Json:
    """Return the entry in /v1/models for a model, or for one of its adapters."""
    return {
        "id": name,
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(model.created, UTC).isoformat(),
        "max_input_tokens": model.bundle.manifest.settings.context,
    }
