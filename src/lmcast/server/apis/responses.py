"""OpenAI's Responses API. Nothing is stored, so each request carries its whole conversation."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator
from pydantic_core import from_json

from lmcast.chat.conversation import Conversation, read_tool_use
from lmcast.errors import OptionError
from lmcast.server.apis.base import (
    EMPTY,
    ApiObject,
    FailFastList,
    Json,
    Reply,
    Unsupported,
    call_entry,
    function_entry,
    image_part,
    schema_format,
    system_messages,
    text_part,
)
from lmcast.server.apis.blocks import Block, BlockReply
from lmcast.server.apis.openai_chat import Reasoning
from lmcast.server.apis.sampled import Sampled
from lmcast.server.errors import ApiError
from lmcast.server.jobs import Job, Task

# A custom tool takes free text. The model sees a function with this as its only argument.
_INPUT = "input"

_OWN_ITEMS = (
    *("message", "reasoning", "additional_tools", "tool_search_output"),
    *("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
)


class Part(ApiObject):
    """A part of an item's content."""

    type: str
    text: str = ""
    refusal: str = ""
    image_url: str = ""
    detail: str = "auto"

    def plain(self) -> Json:
        if self.type == "input_image":
            return image_part(self.image_url, self.detail)
        if self.type.endswith("text") or self.type == "refusal":
            return text_part(self.text or self.refusal)
        reason = f"a part of the type {self.type!r:.80} is not supported; send text or images"
        raise OptionError("input", reason)


class Tool(ApiObject):
    """An entry in `tools`: a function, a custom tool, a namespace of those, or a hosted tool."""

    type: str
    name: str = ""
    namespace: str = ""  # where a `tool_choice` names a tool
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] = {}
    tools: "FailFastList[Tool]" = []
    mode: Literal["auto", "required"] = "auto"  # of a `tool_choice` of the type allowed_tools


class Item(ApiObject):
    """An item of the input. Its `type` says which of the other fields it has."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | FailFastList[Part] = ""
    summary: FailFastList[Part] = []
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str | dict[str, Any] = ""
    input: str = ""
    output: str | FailFastList[Part] | dict[str, Any] = ""
    tools: FailFastList[Tool] = []  # those that the client adds in the middle of a conversation

    @model_validator(mode="before")
    @classmethod
    def _without_hosted_fields(cls, fields: object) -> object:
        """Keep only the type of a hosted tool's item, whose fields may have other forms."""
        is_hosted = isinstance(fields, dict) and (fields.get("type") or "message") not in _OWN_ITEMS
        return {"type": fields["type"]} if isinstance(fields, dict) and is_hosted else fields


class Text(ApiObject):
    """The form of the answer's text."""

    format: dict[str, Any] = {"type": "text"}


@dataclass(frozen=True)
class _Function:
    """One of the client's tools, as the function that the model sees."""

    name: str  # with its namespace, if another tool has the same name
    namespace: Tool
    tool: Tool

    def declaration(self) -> Json:
        tool, texts = self.tool, (self.namespace.description, self.tool.description)
        description = "\n\n".join(filter(None, texts)) or None
        if tool.type == "function":
            given = {"parameters": tool.parameters, "strict": tool.strict or None}
            return function_entry(name=self.name, description=description, **given)
        text = "The tool's input, as plain text."
        if grammar := tool.format.get("definition"):
            text += f" It must fit this grammar:\n{grammar}"
        properties = {_INPUT: {"type": "string", "description": text}}
        parameters = {"type": "object", "properties": properties, "required": [_INPUT]}
        return function_entry(name=self.name, description=description, parameters=parameters)


class ResponseBody(Sampled):
    """The body of a request to /v1/responses."""

    input: str | FailFastList[Item]
    instructions: str | None = None
    tools: FailFastList[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = Field(default=None, ge=1)
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    include: FailFastList[str] = []
    top_logprobs: int = Field(default=0, ge=0, le=20)
    metadata: dict[str, str] = {}

    unsupported: ClassVar[Unsupported] = Sampled.unsupported | {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), EMPTY),
        "background": (False,),
    }

    @cached_property
    def functions(self) -> dict[tuple[str, str], _Function]:
        """The tools that the client runs, by their namespace and name. Hosted ones are skipped."""
        added = (tool for item in self._items for tool in item.tools)
        found: dict[tuple[str, str], _Function] = {}
        for outer in (*self.tools, *added):
            namespace = (
                outer if outer.type == "namespace" else Tool(type="namespace", tools=[outer])
            )
            for tool in (tool for tool in namespace.tools if tool.type in ("function", "custom")):
                found[namespace.name, tool.name] = _Function(tool.name, namespace, tool)
        uses = Counter(name for _, name in found)
        for (space, name), function in found.items():
            if space and uses[name] > 1:
                found[space, name] = replace(function, name=f"{space}.{name}")
        return found

    def task(self) -> Task:
        messages = system_messages(self.instructions)
        tools = [function.declaration() for function in self.functions.values()]
        conversation = Conversation(
            [*messages, *self._messages()],
            read_tool_use(tools, self._tool_choice(), self.parallel_tool_calls),
            self.chat_template_kwargs,
            self.reasoning.effort,
        )
        format = self.text.format if self.text.format.get("type") != "text" else None
        if format and format.get("type") == "json_schema":
            format = schema_format(format.get("schema", {}))
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        top = self.top_logprobs if has_logprobs else None
        sampling = self.sampling(self.max_output_tokens, response_format=format, logprobs=top)
        return Task([conversation], sampling)

    def reply(self, job: Job) -> Reply:
        return ResponseReply(job, self)

    @property
    def _items(self) -> list[Item]:
        return (
            [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )

    def _messages(self) -> list[Json]:
        """Return the input as messages. One answer's thought, text and calls make one of them."""
        messages: list[Json] = []
        for message in (message for item in self._items for message in self._plain(item)):
            last: Json = messages[-1] if messages else {"role": None}
            if not last["role"] == message["role"] == "assistant" or "reasoning_content" in message:
                messages.append({"content": []} | message)
                continue
            for name in message.keys() - {"role"}:
                last.setdefault(name, []).extend(message[name])
        return messages

    def _plain(self, item: Item) -> Iterator[Json]:
        """Yield what an item adds to the conversation. A hosted tool's items add nothing."""
        match item.type:
            case "message" if item.role:
                yield {"role": item.role, "content": _parts(item.content)}
            case "reasoning":
                texts = (part.get("text") for part in _parts(item.content or item.summary))
                if thought := "\n".join(filter(None, texts)):
                    yield {"role": "assistant", "reasoning_content": thought}
            case "function_call" | "custom_tool_call":
                arguments = item.arguments if item.type == "function_call" else {_INPUT: item.input}
                call = call_entry(item.call_id, self._model_name(item), arguments)
                yield {"role": "assistant", "tool_calls": [call]}
            case "function_call_output" | "custom_tool_call_output":
                yield {"role": "tool", "tool_call_id": item.call_id, "content": _parts(item.output)}
            case "message" | "item_reference" | "compaction":
                reason = "this server stores nothing, so an item must have its role and its content"
                raise OptionError("input", reason)

    def _model_name(self, named: Item | Tool) -> str:
        """Return the name under which the model knows a tool."""
        function = self.functions.get((named.namespace, named.name))
        return function.name if function else named.name

    def _tool_choice(self) -> object:
        if isinstance(choice := self.tool_choice, str):
            return choice
        if choice.type in ("function", "custom"):
            return function_entry(name=self._model_name(choice))
        if choice.type != "allowed_tools":
            reason = f"the hosted tool {choice.type!r:.80} is not supported, so it cannot be chosen"
            raise OptionError("tool_choice", reason)
        own = (tool for tool in choice.tools if tool.type in ("function", "custom"))
        tools = [function_entry(name=self._model_name(tool)) for tool in own]
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": tools}}


def _parts(content: object) -> list[Json]:
    if not isinstance(content, str | list):
        raise OptionError("input", "a call's output must be a text or a list of parts")
    return [text_part(content)] if isinstance(content, str) else [part.plain() for part in content]


class ResponseReply(BlockReply):
    """A response, in which each block is an output item."""

    def __init__(self, job: Job, body: ResponseBody) -> None:
        super().__init__(job)
        self._functions = {function.name: function for function in body.functions.values()}
        self._numbers, self._sent = count(), 0  # the characters of a custom tool's input, so far
        echoed = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls"}
        echoed |= {"reasoning", "temperature", "text", "top_p"}
        self._head = {
            "id": job.new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": job.model,
            **body.model_dump(include=echoed),
            "tools": [tool.model_dump(exclude_unset=True) for tool in body.tools],
            "tool_choice": body.model_dump(include={"tool_choice"}, exclude_unset=True).get(
                "tool_choice", "auto"
            ),
            "store": False,
        }

    def framed(self, event: Json) -> str:
        return super().framed(event | {"sequence_number": next(self._numbers)})

    def opening(self) -> list[Json]:
        created = {"type": "response.created", "response": self._response("in_progress")}
        return [created, *self.keep_alive()]

    def keep_alive(self) -> list[Json]:
        """Return an event, and not a comment, because Codex times out between events."""
        response: Json = {**self._response("in_progress"), "instructions": None, "tools": []}
        return [{"type": "response.in_progress", "response": response}]

    def opened(self, block: Block) -> list[Json]:
        item, self._sent = self._item(block) | {"status": "in_progress"}, 0
        if block.kind == "call":
            return [self._event(block, "output_item.added", item=item)]
        added = self._event(block, "output_item.added", item=item | {"content": []})
        return [added, self._part_event(block, "content_part.added", part=item["content"][0])]

    def grown(self, block: Block, text: str, logprobs: list[Json]) -> list[Json]:
        if block.kind == "thought":
            return [self._part_event(block, "reasoning_text.delta", delta=text)]
        if block.kind == "text":
            return [self._part_event(block, "output_text.delta", delta=text, logprobs=logprobs)]
        if not self._is_custom(block):
            return [self._item_event(block, "function_call_arguments.delta", delta=text)]
        whole = _custom_input(block)
        new, self._sent = whole[self._sent :], max(self._sent, len(whole))
        return [self._item_event(block, "custom_tool_call_input.delta", delta=new)] if new else []

    def closed(self, block: Block) -> list[Json]:
        item = self._item(block)
        if self._is_custom(block):
            events = [self._item_event(block, "custom_tool_call_input.done", input=item["input"])]
        elif block.kind == "call":
            whole = {"name": item["name"], "arguments": block.text}
            events = [self._item_event(block, "function_call_arguments.done", **whole)]
        else:
            (part,) = item["content"]
            more = {"logprobs": block.logprobs} if block.kind == "text" else {}
            events = [
                self._part_event(block, f"{part['type']}.done", text=block.text, **more),
                self._part_event(block, "content_part.done", part=part),
            ]
        return [*events, self._event(block, "output_item.done", item=item)]

    def closing(self) -> list[Json]:
        response = self.finished()
        return [{"type": f"response.{response['status']}", "response": response}]

    def failure(self, error: ApiError) -> list[Json]:
        code = "server_error" if error.status >= 500 else error.code or "invalid_prompt"
        response: Json = self._response("failed") | {"error": {"code": code, "message": str(error)}}
        return [{"type": "response.failed", "response": response}]

    def finished(self) -> Json:
        job = self.job
        usage = {
            "input_tokens": job.prompt_tokens,
            "input_tokens_details": {"cached_tokens": job.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": job.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": job.reasoning_tokens},
            "total_tokens": job.prompt_tokens + job.generated_tokens,
        }
        return self._response("incomplete" if self.is_cut_off else "completed") | {
            "output": list(map(self._item, self.blocks)),
            "incomplete_details": {"reason": "max_output_tokens"} if self.is_cut_off else None,
            "usage": usage,
        }

    def _response(self, status: str) -> Json:
        unknown = dict.fromkeys(("error", "incomplete_details", "usage"))
        return self._head | unknown | {"status": status, "output": []}

    def _item(self, block: Block) -> Json:
        item = {"id": _item_id(block), "status": "incomplete" if block.is_cut_off else "completed"}
        if block.kind == "thought":
            content = [{"type": "reasoning_text", "text": block.text}]
            return item | {"type": "reasoning", "summary": [], "content": content}
        if block.kind == "text":
            part: Json = {"type": "output_text", "text": block.text, "annotations": []}
            part["logprobs"] = list(block.logprobs)
            return item | {"type": "message", "role": "assistant", "content": [part]}
        function = self._functions[block.name]
        item |= {"call_id": f"call_{block.id}", "name": function.tool.name}
        item |= {"namespace": function.namespace.name} if function.namespace.name else {}
        if self._is_custom(block):
            return item | {"type": "custom_tool_call", "input": _custom_input(block)}
        return item | {"type": "function_call", "arguments": block.text}

    def _is_custom(self, block: Block) -> bool:
        return block.kind == "call" and self._functions[block.name].tool.type == "custom"

    def _event(self, block: Block, type: str, **fields: object) -> Json:
        return {"type": f"response.{type}", "output_index": block.index, **fields}

    def _item_event(self, block: Block, type: str, **fields: object) -> Json:
        return self._event(block, type, item_id=_item_id(block), **fields)

    def _part_event(self, block: Block, type: str, **fields: object) -> Json:
        return self._item_event(block, type, content_index=0, **fields)


def _item_id(block: Block) -> str:
    return {"thought": "rs_", "text": "msg_", "call": "fc_"}[block.kind] + block.id


def _custom_input(block: Block) -> str:
    """Return as much of a custom tool's input as its call's arguments have so far."""
    try:
        return str(from_json(block.text, allow_partial="trailing-strings").get(_INPUT, ""))
    except ValueError:
        return ""
