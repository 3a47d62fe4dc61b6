"""The sampling fields that OpenAI's and Anthropic's routes share, with llama.cpp's and vLLM's."""

import contextlib
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import AliasChoices, Field, field_validator

from lmcast.errors import OptionError
from lmcast.runtime.sampling import Sampling, read_sampling
from lmcast.server.apis.base import (
    EMPTY,
    Completion,
    FailFastList,
    Json,
    Unsupported,
    schema_format,
)

MAX_BIASES = 1024

_BUDGET_NAMES = AliasChoices(
    "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget", "reasoning_budget"
)


class Sampled(Completion):
    """A request with OpenAI's sampling fields, and those that llama.cpp and vLLM add to them."""

    temperature: float = Field(default=1, ge=0, le=2)
    top_p: float = Field(default=1, ge=0, le=1)
    seed: int | None = None  # −1 asks for a random one
    stop: str | FailFastList[str] = []
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    logit_bias: dict[int, float] = {}
    response_format: dict[str, Any] | None = None

    n_predict: int | None = Field(default=None, ge=-1)
    top_k: int = Field(default=0, ge=-1)
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    repetition_penalty: float | None = None  # covers the whole sequence, as in `transformers`
    ignore_eos: bool = False
    grammar: str = ""
    json_schema: dict[str, Any] | None = None
    reasoning_budget: int = Field(default=-1, ge=-1, validation_alias=_BUDGET_NAMES)
    chat_template_kwargs: dict[str, Any] = {}

    # In other servers, these add to the input or constrain the answer.
    unsupported: ClassVar[Unsupported] = {
        **dict.fromkeys(("images", "image_data", "multi_modal_data", "prompt_embeds"), EMPTY),
        **dict.fromkeys(("structured_outputs", "lora", "stop_token_ids"), EMPTY),
        **dict.fromkeys(("chat_template", "documents", "grammar_triggers"), EMPTY),
        **{f"guided_{kind}": EMPTY for kind in ("json", "regex", "choice", "grammar")},
        "grammar_lazy": (False,),
    }

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _read_biases(cls, biases: object) -> object:
        if isinstance(biases, dict | list) and len(biases) > MAX_BIASES:
            raise ValueError(f"there are more than {MAX_BIASES} tokens")
        with contextlib.suppress(TypeError, ValueError):  # llama.cpp takes a list of pairs too
            biases = dict(biases) if isinstance(biases, list) else biases
        if not isinstance(biases, dict):
            return biases
        return {id: -100 if bias is False else bias for id, bias in biases.items()}

    @field_validator("chat_template_kwargs")
    @classmethod
    def _has_no_tools(cls, variables: dict[str, Any]) -> dict[str, Any]:
        if "tools" in variables:
            raise ValueError("tools cannot be set in chat_template_kwargs; use the field tools")
        return variables

    def with_defaults(self, defaults: Mapping[str, object]) -> Self:
        has_penalty = self.repetition_penalty is not None
        return super().with_defaults(
            {k: v for k, v in defaults.items() if not (has_penalty and k.startswith("repeat_"))}
        )

    def sampling(self, max_tokens: int | None, **overrides: object) -> Sampling:
        """Return the request's sampling settings. An override of None changes nothing."""
        same = Sampled.model_fields.keys() & set(Sampling.__struct_fields__)
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        limit = max_tokens if self.n_predict is None else self.n_predict
        options = {name: getattr(self, name) for name in same} | {
            "max_tokens": None if limit == -1 else limit,
            "seed": None if self.seed == -1 else self.seed,
            "reasoning_budget": None if self.reasoning_budget == -1 else self.reasoning_budget,
            "top_k": max(0, self.top_k),
            "stop": list(filter(None, stops)),
            "response_format": self._response_format(),
        }
        if self.repetition_penalty is not None and self.repeat_penalty is None:
            window = -1 if self.repeat_last_n is None else self.repeat_last_n
            options |= {"repeat_penalty": self.repetition_penalty, "repeat_last_n": window}
        return read_sampling(options | {k: v for k, v in overrides.items() if v is not None})

    def _response_format(self) -> Json | None:
        """Return OpenAI's form of the format. llama.cpp has two more places for a schema."""
        match self.response_format, self.json_schema:
            case {"type": "json_object" | "json_schema", "schema": dict(schema)}, None:
                return schema_format(schema or {"type": "object"})
            case None | {"type": "text" | "json_object"}, dict(schema):
                return schema_format(schema or {"type": "object"})
            case _, dict():
                raise OptionError("json_schema", "give json_schema or response_format, not both")
        return self.response_format
