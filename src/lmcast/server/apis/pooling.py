"""The routes that embed and rerank: OpenAI's, Ollama's, and that of llama.cpp, Jina and Cohere."""

import base64
import os
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec
from pydantic import AliasChoices, Field, StrictInt

from lmcast.errors import OptionError, UsageError
from lmcast.formats import Array
from lmcast.runtime.pooling import Dimensions, Pooled
from lmcast.runtime.runner import Runner
from lmcast.runtime.texts import EncodedText, Texts, indexed
from lmcast.server.apis.base import EMPTY, Body, FailFastList, Json
from lmcast.server.apis.ollama import asks_to_unload
from lmcast.server.jobs import MAX_PROMPT_TOKENS

# The limits on one request: its texts, and the numbers in all their vectors.
MAX_TEXTS, MAX_VALUES = 8192, 1 << 22


class PoolingBody(Body):
    """A request for the vector or the score of each of some texts."""

    prompt_name: str | None = None
    truncate: bool = False

    def requests(self, runner: Runner, adapter: str | None, salt: bytes) -> list[Pooled]:
        """Return a request for each text. This runs in a worker thread."""
        encoder = Texts(
            runner.prompts, self.needs, self.prompt_name, self._cuts, '"truncate": true'
        )
        number, found, tokens = runner.prompts.adapter(adapter), [], 0
        for text in self._encoded(encoder):
            if (tokens := tokens + len(text.tokens)) > MAX_PROMPT_TOKENS:
                raise UsageError(
                    f"the texts have more than the limit of {MAX_PROMPT_TOKENS:,} tokens; "
                    "split the request"
                )
            found.append(Pooled(runner.engine, text, number, salt))
        return found

    def answer(self, runner: Runner, model: str, done: Sequence[Pooled], seconds: float) -> Any:
        """Return the reply. This runs in a worker thread."""
        raise NotImplementedError

    def _encoded(self, encoder: Texts) -> Iterator[EncodedText]:
        raise NotImplementedError

    @property
    def _cuts(self) -> bool:
        return self.truncate


class _Embedding(PoolingBody):
    needs = "embed"
    input: Any  # a text or a list of token ids, or a list of either
    dimensions: StrictInt | None = None

    def _encoded(self, encoder: Texts) -> Iterator[EncodedText]:
        is_list = isinstance(self.input, list) and not (self.input and type(self.input[0]) is int)
        texts = self.input if is_list else [self.input]
        most = min(MAX_TEXTS, MAX_VALUES // Dimensions(encoder.manifest, self.dimensions).count)
        _require_few(texts, "input", most)
        return encoder.passages(indexed("input", texts) if is_list else [(self.input, "the input")])

    def _vectors(self, runner: Runner, done: Sequence[Pooled]) -> Iterator[Array]:
        kept = Dimensions(runner.manifest, self.dimensions)
        return (kept.of(request.values) for request in done)


class EmbeddingsBody(_Embedding):
    """The body of a request to /v1/embeddings."""

    encoding_format: Literal["float", "base64"] = "float"

    def _encoded(self, encoder: Texts) -> Iterator[EncodedText]:
        if self.input == []:
            raise OptionError("input", "input is an empty list; give at least one text")
        return super()._encoded(encoder)

    def answer(self, runner: Runner, model: str, done: Sequence[Pooled], seconds: float) -> Json:
        write = _as_numbers if self.encoding_format == "float" else _as_base64
        data = [
            {"object": "embedding", "index": index, "embedding": write(vector)}
            for index, vector in enumerate(self._vectors(runner, done))
        ]
        return {"object": "list", "data": data, "model": model, "usage": _usage(done)}


class OllamaEmbedBody(_Embedding):
    """The body of a request to /api/embed. Without an input, it only loads the model."""

    input: Any = []
    truncate: bool = True
    keep_alive: float | str | None = None

    @property
    def unloads_model(self) -> bool:
        return asks_to_unload(self.keep_alive)

    def answer(self, runner: Runner, model: str, done: Sequence[Pooled], seconds: float) -> Json:
        return {
            "model": model,
            "embeddings": list(map(_as_numbers, self._vectors(runner, done))),
            "total_duration": round(seconds * 1e9),
            "load_duration": 0,
            "prompt_eval_count": token_count(done),
        }


class OllamaPromptBody(OllamaEmbedBody):
    """The body of a request to /api/embeddings, Ollama's older route, which takes one text."""

    input: str = Field(default="", validation_alias="prompt")

    def answer(self, runner: Runner, model: str, done: Sequence[Pooled], seconds: float) -> Json:
        return {"embedding": _as_numbers(next(self._vectors(runner, done)))}


class RerankBody(PoolingBody):
    """The body of a request to /v1/rerank. A document is a text, or an object with a `text`."""

    needs = "rerank"
    unsupported = {"rank_fields": (*EMPTY, ["text"])}
    query: str
    documents: FailFastList[Any]
    top_n: int | None = Field(default=None, ge=1, validation_alias=AliasChoices("top_n", "top_k"))
    return_documents: bool = False
    max_tokens_per_doc: int | None = Field(default=None, ge=1)  # Cohere's way to ask for a cut

    @property
    def _cuts(self) -> bool:
        return self.truncate or self.max_tokens_per_doc is not None

    def _encoded(self, encoder: Texts) -> Iterator[EncodedText]:
        _require_few(self.documents, "documents", MAX_TEXTS)
        texts = indexed("documents", map(_text_of, self.documents))
        return encoder.pairs(self.query, texts, self.max_tokens_per_doc)

    def answer(self, runner: Runner, model: str, done: Sequence[Pooled], seconds: float) -> Json:
        scores, results = [float(request.values[0]) for request in done], list[Json]()
        for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n]:
            results.append({"index": index, "relevance_score": scores[index]})
            if self.return_documents:
                results[-1]["document"] = {"text": _text_of(self.documents[index])}
        reply = {"id": f"rerank-{os.urandom(12).hex()}", "object": "list", "model": model}
        return reply | {"results": results, "usage": _usage(done)}


def token_count(requests: Sequence[Pooled]) -> int:
    return sum(len(request.sequence.tokens) for request in requests)


def _usage(done: Sequence[Pooled]) -> Json:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), token_count(done))


def _require_few(texts: Sequence[object], field: str, most: int) -> None:
    if len(texts) > most:
        raise OptionError(field, f"{field} has more than the limit of {most:,} texts; split it")


def _text_of(document: object) -> object:
    if isinstance(document, dict) and "text" not in document:
        raise OptionError("documents", 'a document that is an object must have a "text"')
    return document["text"] if isinstance(document, dict) else document


def _as_numbers(vector: Array) -> msgspec.Raw:
    """Return a vector as JSON at once, so that a reply never holds millions of Python's floats."""
    return msgspec.Raw(msgspec.json.encode(vector.tolist()))


def _as_base64(vector: Array) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()
