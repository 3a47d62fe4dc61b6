"""llama.cpp's routes for the tokenizer."""

import contextlib
from collections.abc import Iterator

from pydantic import StrictInt

from lmcast.errors import UsageError
from lmcast.runtime.lengths import PromptTooLong, require_short_input, require_short_text
from lmcast.server.apis.base import (
    FailFastList,
    Json,
    Query,
)
from lmcast.server.models import ServedModel

# The most tokens that a route counts or converts, if the model's context is not longer.
MOST_TOKENS = 1 << 18


class TokenizeBody(Query):
    """The body of a request to /tokenize."""

    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False

    def answer(self, model: ServedModel) -> Json:
        tokenizer = model.prompts.text_tokenizer
        with token_limit(model) as limit:
            require_short_input(self.content, tokenizer, limit)
            text = self.content if self.parse_special else tokenizer.escape(self.content)
            require_short_text(text, tokenizer, limit)
        ids = tokenizer.encode(text, self.add_special)
        if not self.with_pieces:
            return {"tokens": ids}
        return {"tokens": [{"id": id, "piece": _piece(tokenizer.bytes_of(id))} for id in ids]}


class DetokenizeBody(Query):
    """The body of a request to /detokenize."""

    tokens: FailFastList[StrictInt] = []

    def answer(self, model: ServedModel) -> Json:
        with token_limit(model) as limit:
            if len(self.tokens) > limit:
                raise PromptTooLong(f"{len(self.tokens)} tokens", limit)
        model.prompts.require_ids(self.tokens)
        tokenizer = model.prompts.text_tokenizer
        return {"content": tokenizer.decode(self.tokens, tokenizer.special_ids)}


@contextlib.contextmanager
def token_limit(model: ServedModel) -> Iterator[int]:
    """Yield the most tokens that a query may have, and name that limit if the block passes it."""
    limit = max(MOST_TOKENS, model.bundle.manifest.settings.context)
    try:
        yield limit
    except PromptTooLong as cause:
        raise UsageError(
            f"the text is longer than this route's limit of {limit:,} tokens"
        ) from cause


def _piece(data: bytes) -> str | list[int]:
    """Return a token's text or, if it is only a part of a character, its bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
