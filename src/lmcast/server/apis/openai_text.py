"""OpenAI's text completions, which continue raw text or token ids."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

from pydantic import Field, StrictInt, field_validator, model_validator

from lmcast.chat.infill import Infill
from lmcast.runtime.requests import Generation, Piece
from lmcast.runtime.sampling import Logprob
from lmcast.server.apis.base import FailFastList, Json, Reply, finite, token_text
from lmcast.server.apis.openai_chat import ChoicesBody, ChoicesReply, choice
from lmcast.server.jobs import Job, Task
from lmcast.text.streaming import Detokenizer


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


class TextReply(ChoicesReply):
    """A text completion, whose choices may each start with an echo of the prompt."""

    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, job: Job, body: TextBody) -> None:
        super().__init__(job, body, body.logprobs is not None)
        decode = job.tokenizer.decode if job.tokenizer else lambda ids: ""
        texts = [prompt if isinstance(prompt, str) else decode(prompt) for prompt in body.prompts]
        prompts = [text for text in texts for _ in range(job.choices)]
        self._echoes = dict(enumerate(prompts)) if body.echo else {}  # those not yet sent
        self._offsets = list(map(len, prompts))  # where each choice's next token begins

    def events(self, index: int, piece: Piece) -> list[Json]:
        has_news = piece.text or piece.finish_reason or piece.text_logprobs or index in self._echoes
        return [self.chunk(self.whole_choice(index, piece))] if has_news else []

    def whole_choice(self, index: int, piece: Piece) -> Json:
        echo, generation = self._echoes.pop(index, None), self.job.generations[index]
        if not self.has_logprobs:
            return choice(index, None, piece.finish_reason, text=(echo or "") + piece.text)
        scored = list[Logprob | int](piece.text_logprobs)
        start, self._offsets[index] = self._offsets[index], self._offsets[index] + len(piece.text)
        tokens = [entry.token for entry in piece.text_logprobs]
        offsets = [start + offset for offset in self._offsets_in(piece.text, tokens)]
        if echo is not None:  # nothing predicts a prompt's first token
            scored[:0] = generation.prompt.tokens[0], *generation.prompt_logprobs
            offsets[:0] = self._offsets_in(echo, generation.prompt.tokens)
        logprobs: Json = self._logprobs(scored) | {"text_offset": offsets}
        if echo is not None and self._has_unseen_start(generation, echo):
            logprobs["tokens"][0] = ""
        return choice(index, logprobs, piece.finish_reason, text=(echo or "") + piece.text)

    def _logprobs(self, scored: Iterable[Logprob | int]) -> Json:
        def text(token: int) -> str:
            return token_text(self.job.bytes_of(token))

        lists: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": []}
        for item in scored:
            entry: tuple[object, ...]
            if isinstance(item, Logprob):
                top = {text(id): finite(x) for id, x in [*item.top, (item.token, item.logprob)]}
                entry = text(item.token), finite(item.logprob), top
            else:
                entry = text(item), None, None
            for values, value in zip(lists.values(), entry, strict=True):
                values.append(value)
        return lists

    def _offsets_in(self, text: str, tokens: Sequence[int]) -> list[int]:
        """Return where each token begins in a text, which may lack special ones or one space."""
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
