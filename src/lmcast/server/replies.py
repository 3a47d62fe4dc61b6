"""The JSON of answers. Each choice turns its pieces into a stream's chunks, or into a whole."""

import math
import secrets
import time
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, TypeAlias

from lmcast.runtime.requests import Generation, Piece
from lmcast.runtime.sampling import Logprob
from lmcast.server.jobs import Job
from lmcast.text.tokenizer import Tokenizer

Json: TypeAlias = dict[str, Any]

# What OpenAI gives for a token that is all but impossible. JSON has no infinity.
_LEAST_LOGPROB = -9999.0


class Choice:
    prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, job: Job, index: int, tokenizer: Tokenizer | None, scores: bool) -> None:
        self.generation, self._index = job.generations[index], index
        self._job, self._tokenizer, self._scores = job, tokenizer, scores

    def opening(self) -> list[Json]:
        """The chunks that come before any token."""
        return []

    def chunks(self, piece: Piece) -> list[Json]:
        raise NotImplementedError

    def whole(self, piece: Piece) -> Json:
        """Of one piece that holds the entire answer."""
        raise NotImplementedError

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.bytes_of(token) if self._tokenizer else str(token).encode()

    def _choice(self, logprobs: Json | None, reason: str | None, **fields: Any) -> Json:
        return {"index": self._index, **fields, "logprobs": logprobs, "finish_reason": reason}


class ChatChoice(Choice):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, job: Job, index: int, tokenizer: Tokenizer | None, scores: bool) -> None:
        super().__init__(job, index, tokenizer, scores)
        self._reader = job.reader and job.reader()

    def opening(self) -> list[Json]:
        return [self._choice(None, None, delta={"role": "assistant", "content": ""})]

    def chunks(self, piece: Piece) -> list[Json]:
        (text, calls, reason), logprobs, chunks = self._read(piece), self._logprobs(piece), []
        if text or logprobs:
            chunks.append(self._choice(logprobs, None, delta={"content": text}))
        for index, call in enumerate(calls):
            chunks.append(
                self._choice(None, None, delta={"tool_calls": [{"index": index, **call}]})
            )
        return [*chunks, self._choice(None, reason, delta={})] if reason else chunks

    def whole(self, piece: Piece) -> Json:
        text, calls, reason = self._read(piece)
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if calls:
            message |= {"content": text or None, "tool_calls": calls}
        return self._choice(self._logprobs(piece), reason, message=message)

    def _read(self, piece: Piece) -> tuple[str, list[Json], str | None]:
        text = self._reader.push(piece.text) if self._reader else piece.text
        if not (self._reader and piece.finish_reason):
            return text, [], piece.finish_reason
        rest, calls = self._reader.finish()
        listed = [
            {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": vars(call)}
            for call in calls
        ]
        is_called = calls and piece.finish_reason == "stop"
        return text + rest, listed, "tool_calls" if is_called else piece.finish_reason

    def _logprobs(self, piece: Piece) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            data = self._bytes(token)
            return {"token": _spelt(data), "logprob": _finite(logprob), "bytes": list(data)}

        content = [
            entry(each.token, each.logprob) | {"top_logprobs": [entry(*top) for top in each.top]}
            for each in piece.logprobs or ()
            if each.token not in self.generation.ends
        ]
        return {"content": content, "refusal": None} if self._scores else None


class TextChoice(Choice):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, job: Job, index: int, tokenizer: Tokenizer | None, scores: bool) -> None:
        super().__init__(job, index, tokenizer, scores)
        prompt = job.prompts[index]
        self._echo = prompt if job.echoes else None
        self._offset = 0 if job.echoes else len(prompt)

    def chunks(self, piece: Piece) -> list[Json]:
        is_empty = not (piece.text or piece.finish_reason or self._scores or self._echo)
        return [] if is_empty else [self.whole(piece)]

    def whole(self, piece: Piece) -> Json:
        text, scored = piece.text, list[Logprob | int](piece.logprobs or ())
        if self._echo is not None:  # nothing predicts a prompt's first token
            first, others = self.generation.prompt.tokens[0], self.generation.prompt_logprobs
            text, scored, self._echo = self._echo + text, [first, *others, *scored], None
        logprobs = self._logprobs(scored) if self._scores else None
        return self._choice(logprobs, piece.finish_reason, text=text)

    def _logprobs(self, scored: Iterable[Logprob | int]) -> Json:
        lists: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for each in scored:
            data = self._bytes(each if isinstance(each, int) else each.token)
            logprob = top = None
            if isinstance(each, Logprob):
                logprob, pairs = _finite(each.logprob), [*each.top, (each.token, each.logprob)]
                top = {_spelt(self._bytes(token)): _finite(value) for token, value in pairs}
            for name, value in zip(lists, (_spelt(data), logprob, top, self._offset), strict=True):
                lists[name].append(value)
            self._offset += sum(byte >> 6 != 2 for byte in data)  # the bytes that start a character
        return lists


def envelope(kind: type[Choice], model: str, is_chunk: bool) -> Json:
    return {
        "id": f"{kind.prefix}-{secrets.token_hex(12)}",
        "object": kind.chunk_object if is_chunk else kind.whole_object,
        "created": int(time.time()),
        "model": model,
    }


def usage(job: Job, choices: int) -> Json:
    """Each prompt counts once, however many `choices` it has."""
    drawn, firsts = drawn_tokens(job.generations), job.generations[::choices]
    return {
        "prompt_tokens": job.prompt_tokens,
        "completion_tokens": drawn,
        "total_tokens": job.prompt_tokens + drawn,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
    }


def drawn_tokens(generations: Sequence[Generation]) -> int:
    return sum(len(each.sequence.tokens) - len(each.prompt.tokens) for each in generations)


def _spelt(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _LEAST_LOGPROB
