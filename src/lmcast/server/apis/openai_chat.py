"""OpenAI's chat completions, and its list of models."""

import time
from collections import Counter
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from lmcast.chat.conversation import Conversation, read_tool_use
from lmcast.chat.parts import MEDIA_FIELDS
from lmcast.runtime.requests import Piece
from lmcast.server.apis.base import (
    EMPTY,
    ApiObject,
    FailFastList,
    Json,
    Reply,
    Unsupported,
    call_entry,
    image_part,
    text_part,
)
from lmcast.server.apis.sampled import Sampled
from lmcast.server.jobs import MAX_CHOICES, Job, Task
from lmcast.server.models import ServedModel


class TextPart(ApiObject):
    """Text in a message's content. An assistant's refusal counts as text."""

    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class ThinkingPart(ApiObject):
    """A thought in a message's content, where Mistral's clients put it."""

    type: Literal["thinking"]
    thinking: str | FailFastList[TextPart]


class ImageUrl(ApiObject):
    """An image's data URL, and the detail at which to encode it."""

    url: str
    detail: str = "auto"


class ImagePart(ApiObject):
    """An image in a message's content."""

    type: Literal["image_url"]
    image_url: ImageUrl | str


class CalledFunction(ApiObject):
    """The function and the arguments of an earlier tool call."""

    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(ApiObject):
    """A tool call in an earlier message of the assistant."""

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


ContentPart = Annotated[TextPart | ImagePart | ThinkingPart, Field(discriminator="type")]


class Message(ApiObject):
    """One message of a conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | FailFastList[ContentPart] = ""
    name: str | None = None
    tool_calls: FailFastList[ToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str = ""
    reasoning: str = ""  # vLLM's and Ollama's name for the same

    unsupported: ClassVar[Unsupported] = dict.fromkeys((*MEDIA_FIELDS, "function_call"), EMPTY)

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("content is missing")
        return self

    def plain(self) -> Json:
        """Return the message as a conversation holds it."""
        parts, thoughts = list[Json](), [self.reasoning_content or self.reasoning]
        for part in () if isinstance(self.content, str) else self.content:
            match part:
                case TextPart(text=text):
                    parts.append(text_part(text))
                case ImagePart(image_url=ImageUrl(url=url, detail=detail)):
                    parts.append(image_part(url, detail))
                case ImagePart(image_url=str(url)):
                    parts.append(image_part(url))
                case ThinkingPart(thinking=thought):
                    thoughts += [thought] if isinstance(thought, str) else (p.text for p in thought)
        optional = {
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": "".join(thoughts),
            "tool_calls": [
                call_entry(call.id, call.function.name, call.function.arguments)
                for call in self.tool_calls
            ],
        }
        content = self.content if isinstance(self.content, str) else parts
        return {"role": self.role, "content": content} | {k: v for k, v in optional.items() if v}


class StreamOptions(ApiObject):
    """A request's `stream_options`."""

    include_usage: bool = False


class Reasoning(ApiObject):
    """The `reasoning` of a request, as the Responses API and OpenRouter have it."""

    effort: str | None = None


class ChoicesBody(Sampled):
    """The fields that chat completions and text completions share."""

    stream_options: StreamOptions = StreamOptions()
    n: int = Field(default=1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))


class ChatBody(ChoicesBody):
    """The body of a request to /v1/chat/completions."""

    messages: FailFastList[Message] = Field(min_length=1)
    max_tokens: int | None = Field(default=None, ge=-1)
    max_completion_tokens: int | None = Field(default=None, ge=-1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)
    tools: list[Any] = []
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning: Reasoning = Reasoning()
    reasoning_format: Literal["auto", "deepseek", "deepseek-legacy", "none"] = "auto"
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    unsupported: ClassVar[Unsupported] = Sampled.unsupported | {
        "audio": (),
        "modalities": (["text"],),
        "web_search_options": (),
        "functions": ([],),
    }

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if 0 in (self.max_tokens, self.max_completion_tokens):
            raise ValueError("max_tokens must be at least 1, or -1 for no limit")
        return self

    def task(self) -> Task:
        opens_answer = self.add_generation_prompt or self.continue_final_message
        conversation = Conversation(
            [message.plain() for message in self.messages],
            read_tool_use(self.tools, self.tool_choice, self.parallel_tool_calls),
            self.chat_template_kwargs | ({} if opens_answer else {"add_generation_prompt": False}),
            self.reasoning_effort or self.reasoning.effort,
            self.continue_final_message,
            inlines_thought=self.reasoning_format == "none",
        )
        top = self.top_logprobs if self.logprobs else None
        sampling = self.sampling(self.max_completion_tokens or self.max_tokens, logprobs=top)
        return Task([conversation], sampling, self.n)

    def reply(self, job: Job) -> Reply:
        return ChatReply(job, self, self.logprobs)


class ChoicesReply(Reply):
    """A reply with a choice for each generation. Each route says what a choice holds."""

    stream_end = "data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, job: Job, body: ChoicesBody, has_logprobs: bool) -> None:
        super().__init__(job)
        self.has_logprobs, self._has_usage = has_logprobs, body.stream_options.include_usage
        self._head = {
            "id": job.new_id(self.id_prefix),
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": job.model,
        }

    def whole_choice(self, index: int, piece: Piece) -> Json:
        raise NotImplementedError

    def whole(self) -> Json:
        indices = range(len(self.job.generations))
        choices = [self.whole_choice(index, self.whole_piece(index)) for index in indices]
        return self._head | {"choices": choices, "usage": self._usage()}

    def closing(self) -> list[Json]:
        return [self._head | {"choices": [], "usage": self._usage()}] if self._has_usage else []

    def chunk(self, choice: Json) -> Json:
        return self._head | {"choices": [choice]} | ({"usage": None} if self._has_usage else {})

    def _usage(self) -> Json:
        job = self.job
        return {
            "prompt_tokens": job.prompt_tokens,
            "completion_tokens": job.generated_tokens,
            "total_tokens": job.prompt_tokens + job.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": job.reasoning_tokens},
        }


def choice(index: int, logprobs: Json | None, reason: str | None, **fields: Any) -> Json:
    return {"index": index, **fields, "logprobs": logprobs, "finish_reason": reason}


class ChatReply(ChoicesReply):
    """A chat completion."""

    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, job: Job, body: ChoicesBody, has_logprobs: bool) -> None:
        super().__init__(job, body, has_logprobs)
        self._calls = Counter[int]()  # how many each choice has opened

    def opening(self) -> list[Json]:
        first = {"role": "assistant", "content": ""}
        return [self.chunk(choice(n, None, None, delta=first)) for n in range(self.job.choices)]

    def events(self, index: int, piece: Piece) -> list[Json]:
        deltas: list[tuple[Json, Json | None]] = []
        if piece.reasoning:
            deltas.append(({"reasoning_content": piece.reasoning}, None))
        logprobs = self._logprobs(index, piece)
        if piece.text or (logprobs and logprobs["content"]):
            deltas.append(({"content": piece.text}, logprobs))
        for call in piece.tool_calls:
            entry: Json = {"function": {"arguments": call.arguments}}
            if call.index == self._calls[index]:
                entry = call_entry(self.job.new_id("call_"), call.name, call.arguments)
                self._calls[index] += 1
            deltas.append(({"tool_calls": [{"index": call.index, **entry}]}, None))
        choices = [choice(index, logprobs, None, delta=delta) for delta, logprobs in deltas]
        if piece.finish_reason:
            choices.append(choice(index, None, _reason(piece, self._calls[index]), delta={}))
        return list(map(self.chunk, choices))

    def whole_choice(self, index: int, piece: Piece) -> Json:
        message: Json = {"role": "assistant", "content": piece.text, "refusal": None}
        if piece.reasoning:
            message["reasoning_content"] = piece.reasoning
        if piece.tool_calls:
            calls = [
                call_entry(self.job.new_id("call_"), c.name, c.arguments) for c in piece.tool_calls
            ]
            message |= {"content": piece.text or None, "tool_calls": calls}
        reason = _reason(piece, len(piece.tool_calls))
        return choice(index, self._logprobs(index, piece), reason, message=message)

    def _logprobs(self, index: int, piece: Piece) -> Json | None:
        if not self.has_logprobs:
            return None
        return {"content": self.logprob_entries(piece, index), "refusal": None}


def _reason(piece: Piece, calls: int) -> str | None:
    return "tool_calls" if calls and piece.finish_reason == "stop" else piece.finish_reason


def model_entry(name: str, model: ServedModel) -> Json:
    """Return the entry in /v1/models for a model, or for one of its adapters."""
    manifest = model.bundle.manifest
    entry = {"id": name, "object": "model", "created": int(model.created), "owned_by": "lmcast"}
    extra = {"max_model_len": manifest.settings.context, "images": bool(manifest.images)}
    return {**entry, **extra, "task": manifest.task, "sampling": model.own_sampling}
