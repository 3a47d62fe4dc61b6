"""OpenAI's text completions, which continue raw text or token ids."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, Self

from pydantic import Field, StrictInt, field_validator, model_validator

from lmcast.chat.infill import Infill
from lmcast.runtime.requests import Generation, Piece
from lmcast.runtime.sampling import Logprob
from lmcast.server.apis.base import FailFastList, Json, Reply, finite, token_text
from lmcast.server.apis.openai_chat import ChoicesBody, ChoicesReply, choice
from lmcast.server.jobs import Job, Task
from lmcast.text.streaming import Detokenizer
from lmcast.text.tokenizer import Tokenizer


class TextBody(ChoicesBody):
    """The body of a request to /v1/completions."""

    prompt: (
        str | FailFastList[StrictInt] | FailFastList[str] | FailFastList[FailFastList[StrictInt]]
    )
    suffix: str = ""
    max_tokens: int | None = Field(default=16, ge=-1)
    logprobs: int | None = Field(default=None, ge=0, le=20)
    echo: bool = False
    best_of: int | None = None

    @property
    def prompts(self) -> list[Any]:
        """The request's prompts, each a string or a list of token ids."""
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, count: object) -> object:
        return None if count is False else count

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise ValueError("a best_of other than n is not supported; leave it out")
        if self.suffix and (self.echo or not isinstance(self.prompts[0], str)):
            raise ValueError("suffix is not supported with echo, or with token ids")
        return self

    def task(self) -> Task:
        prompts = [Infill(p, self.suffix) for p in self.prompts] if self.suffix else self.prompts
        sampling = self.sampling(self.max_tokens, logprobs=self.logprobs)
        return Task(prompts, sampling, self.n, self.echo and self.logprobs is not None)

    def reply(self, job: Job) -> Reply:
        return TextReply(job, self)


class _Offsets:
    """Counts where each new token begins, in the prompt's text and the answer's together."""

    def __init__(self, tokenizer: Tokenizer | None, prompt: Sequence[int], length: int) -> None:
        self._stream, self._at = Detokenizer(tokenizer, prompt) if tokenizer else None, length

    def next(self, token: int) -> int:
        start = self._at
        self._at += len(self._stream.push(token)) if self._stream else 0
        return start


class TextReply(ChoicesReply):
    """A text completion, whose choices may each start with an echo of the prompt."""

    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, job: Job, body: TextBody) -> None:
        super().__init__(job, body, body.logprobs is not None)
        self._body, self._prompts = body, body.prompts
        self._offsets: dict[int, _Offsets] = {}  # of the choices that have begun
        self._token_text = cache(lambda token: token_text(self.job.bytes_of(token)))

    def events(self, index: int, piece: Piece) -> list[Json]:
        has_echo = self._body.echo and index not in self._offsets
        has_news = piece.text or piece.finish_reason or piece.text_logprobs or has_echo
        return [self.chunk(self.whole_choice(index, piece))] if has_news else []

    def whole_choice(self, index: int, piece: Piece) -> Json:
        generation, tokenizer, echo = self.job.generations[index], self.job.tokenizer, None
        ids = generation.prompt.tokens
        if index not in self._offsets:
            prompt = self._prompts[index // self.job.choices]
            if not isinstance(prompt, str):
                prompt = tokenizer.decode(prompt) if tokenizer else ""
            self._offsets[index] = _Offsets(tokenizer, ids, len(prompt))
            echo = prompt if self._body.echo else None
        text = (echo or "") + piece.text
        if not self.has_logprobs:
            return choice(index, None, piece.finish_reason, text=text)
        scored = list[Logprob | int](piece.text_logprobs)
        offsets = [self._offsets[index].next(entry.token) for entry in piece.text_logprobs]
        if echo is not None:  # nothing predicts a prompt's first token
            scored[:0] = ids[0], *generation.prompt_logprobs
            offsets[:0] = self._offsets_in(echo, ids)
        logprobs: Json = self._logprobs(scored) | {"text_offset": offsets}
        if echo is not None and self._has_unseen_start(generation, echo):
            logprobs["tokens"][0] = ""
        return choice(index, logprobs, piece.finish_reason, text=text)

    def _logprobs(self, scored: Iterable[Logprob | int]) -> Json:
        text = self._token_text
        tokens, logprobs, tops = list[str](), list[float | None](), list[Json | None]()
        for item in scored:
            if isinstance(item, Logprob):
                tokens.append(own := text(item.token))
                logprobs.append(logprob := finite(item.logprob))
                tops.append({text(id): finite(x) for id, x in item.top} | {own: logprob})
            else:
                tokens.append(text(item))
                logprobs.append(None)
                tops.append(None)
        return {"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": tops}

    def _offsets_in(self, text: str, tokens: Sequence[int]) -> list[int]:
        """Return where a prompt's tokens begin in its text, which may lack BOS or a space."""
        if not (tokenizer := self.job.tokenizer):
            return [0] * len(tokens)
        stream, offsets, at = Detokenizer(tokenizer, shown=tokenizer.special_ids), [], 0
        for token in tokens:
            offsets.append(min(at, len(text)))
            own = stream.push(token)
            if token in tokenizer.special_ids and not text.startswith(own, at):
                own = own.removesuffix(tokenizer.token(token) or "")
            if text.startswith(own, at):
                at += len(own)
            else:
                at += len(own) + text.startswith(" " + own, at) - own.startswith(" ")
        return offsets

    def _has_unseen_start(self, generation: Generation, echo: str) -> bool:
        """Return whether a prompt begins with a token, such as BOS, that its text does not have."""
        tokenizer, first = self.job.tokenizer, generation.prompt.tokens[0]
        is_special = tokenizer and first in tokenizer.special_ids
        return bool(tokenizer and is_special and not echo.startswith(tokenizer.token(first) or ""))
