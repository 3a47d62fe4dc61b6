"""What all the APIs build on: the kinds of request body, and the writer of a reply."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from lmcast.bundle import pooling
from lmcast.runtime.requests import Piece
from lmcast.runtime.sampling import Logprob
from lmcast.server.errors import ApiError
from lmcast.server.jobs import Job, Task
from lmcast.server.models import ServedModel

Json: TypeAlias = dict[str, Any]

Item = TypeVar("Item")
# Validation stops at the first bad item: an error for each of a million would stall other requests.
FailFastList: TypeAlias = Annotated[list[Item], Field(fail_fast=True)]

# Maps each field that lmcast cannot honour to its harmless values, which do not affect the answer.
Unsupported: TypeAlias = dict[str, tuple[object, ...]]
EMPTY: tuple[object, ...] = ("", [], {})

# JSON has no infinity, so this is the log probability that OpenAI gives an impossible token.
_MIN_LOGPROB = -9999.0


class ApiObject(BaseModel):
    """A JSON object in a request. A null counts as absent, and an unknown field is ignored.

    The fields in `unsupported` are refused instead, because ignoring them would change the answer.
    """

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)
    unsupported: ClassVar[Unsupported] = {}

    @model_validator(mode="before")
    @classmethod
    def _only_supported(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        for name, harmless in cls.unsupported.items():
            if fields.get(name) not in (None, *harmless):
                raise ValueError(f"{name} is not supported; leave it out")
        return {name: value for name, value in fields.items() if value is not None}

    def with_defaults(self, defaults: Mapping[str, object]) -> Self:
        """Return a copy that has these values for the fields that the request has left out."""
        left_out = (defaults.keys() & type(self).model_fields.keys()) - self.model_fields_set
        return self.model_copy(update={name: defaults[name] for name in left_out})


class Body(ApiObject):
    """The body of a POST request, which is for one model."""

    needs: ClassVar[pooling.Task] = "generate"  # if it names no model, the first that does this
    model: str | None = None
    # Under vLLM's name. An empty salt is refused: it is more likely a lost secret than a choice.
    cache_salt: str | None = Field(default=None, min_length=1)
    cache_prompt: bool = True  # under llama.cpp's name

    @property
    def unloads_model(self) -> bool:
        """Whether the model is to be unloaded afterwards, if no other request is using it."""
        return False


class Query(Body):
    """A request about a model, which generates nothing."""

    loads_model: ClassVar[bool] = True

    @property
    def has_images(self) -> bool:
        return False

    def answer(self, model: ServedModel) -> Json:
        """Return the reply. This runs in a worker thread."""
        raise NotImplementedError


class Completion(Body):
    """A request that generates."""

    stream: bool = False

    def task(self) -> Task:
        raise NotImplementedError

    def reply(self, job: Job) -> "Reply":
        raise NotImplementedError


class Reply:
    """Writes the answer to one request: as the events of a stream, or as one `whole` object.

    Its `job` has no generations until the model is loaded and the prompts are ready.
    """

    stream_type: ClassVar[str] = "text/event-stream; charset=utf-8"
    stream_end: ClassVar[str] = ""  # the text after the last event

    def __init__(self, job: Job) -> None:
        self.job = job

    def opening(self) -> list[Json]:
        """Return the events that come before any token."""
        return []

    def keep_alive(self) -> list[Json]:
        """Return the events that show a client that the request is still running."""
        return []

    def events(self, index: int, piece: Piece) -> list[Json]:
        """Return the events for one piece of the job's generation `index`."""
        raise NotImplementedError

    def closing(self) -> list[Json]:
        """Return the events that come after all the pieces."""
        return []

    def failure(self, error: ApiError) -> list[Json]:
        """Return the events that end a stream which has failed."""
        return [openai_error(error)]

    def whole(self) -> Json:
        """Return the reply to a request that is not streamed. Raise a generation's error."""
        raise NotImplementedError

    def framed(self, event: Json) -> str:
        """Return an event as a server-sent event, which is named after its `type` if it has one."""
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {compact(event)}\n\n"

    def whole_piece(self, index: int = 0) -> Piece:
        """Return all of a generation's answer as one piece."""
        return Piece(**vars(self.job.generations[index].result()))

    def logprob_entries(self, piece: Piece, index: int = 0) -> list[Json]:
        """Return OpenAI's entries for the tokens of a piece's text. Ollama's are the same."""

        def entry(token: int, logprob: float) -> Json:
            data = self.job.bytes_of(token)
            return {"token": token_text(data), "logprob": finite(logprob), "bytes": list(data)}

        ends = self.job.generations[index].ends
        scored: Iterable[Logprob] = (s for s in piece.text_logprobs if s.token not in ends)
        return [
            entry(s.token, s.logprob) | {"top_logprobs": [entry(*top) for top in s.top]}
            for s in scored
        ]


def openai_error(error: ApiError) -> Json:
    type = "invalid_request_error" if error.status < 500 else "server_error"
    return {
        "error": {"message": str(error), "type": type, "param": error.param, "code": error.code}
    }


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def text_parts(*texts: str) -> list[Json]:
    """Return a part for each of the texts that is not empty."""
    return [text_part(text) for text in texts if text]


def system_messages(content: str | list[Json] | None) -> list[Json]:
    """Return a list with a system message, or an empty one if there is no content for it."""
    return [{"role": "system", "content": content}] if content else []


def image_part(url: str, detail: str = "auto") -> Json:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def call_entry(id: str, name: str, arguments: object) -> Json:
    """Return an entry of a message's `tool_calls`."""
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_entry(**fields: object) -> Json:
    """Return an entry of a conversation's `tools`, or a `tool_choice` that names a function."""
    return {"type": "function", "function": fields}


def schema_format(schema: Mapping[str, Any]) -> Json:
    """Return the `response_format` for a JSON schema."""
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def token_text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _MIN_LOGPROB
