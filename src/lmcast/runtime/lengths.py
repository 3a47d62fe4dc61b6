"""Refuses a prompt that cannot fit before much time or memory has gone into it.

Escaping a special token makes its text ten times as long, and the tokenizer takes over a hundred
bytes for each token. So a text is measured before each of those steps.
"""

from collections.abc import Iterator, Mapping
from itertools import islice

from lmcast.errors import UsageError
from lmcast.text.tokenizer import Tokenizer, typed_length

# A prompt may have this many characters for each token of the context, and always the `_LEAST`.
# Prose has about four.
_PER_TOKEN, _LEAST = 32, 1 << 20


class PromptTooLong(UsageError):
    """The error for a prompt that does not fit the context."""

    def __init__(self, size: str, context: int, remedy: str = "shorten it") -> None:
        super().__init__(
            f"the prompt is too long: it has {size}, and the context is {context} tokens; "
            f"{remedy}, or give a larger --context"
        )


def require_short_input(given: object, tokenizer: Tokenizer, context: int) -> None:
    """Raise PromptTooLong if the texts in a JSON value are far more than a context can hold.

    A template may leave some of them out, such as old thoughts, so the limits here are loose.
    """
    texts, most = list(_texts(given)), max(_LEAST, _PER_TOKEN * context)
    if (length := sum(map(len, texts))) <= _LEAST // 16:
        return
    special = (at for text in texts for at in tokenizer.find(text))
    if length > 2 * most or next(islice(special, most // _PER_TOKEN, None), None) is not None:
        raise PromptTooLong(f"{length:,} characters", context)


def require_short_text(text: str, tokenizer: Tokenizer, context: int) -> None:
    """Raise PromptTooLong if a prompt's whole text surely has more tokens than the context."""
    length = typed_length(text)
    if length > max(_LEAST, _PER_TOKEN * context) or tokenizer.exceeds(text, context):
        raise PromptTooLong(f"{length:,} characters", context)


def _texts(value: object) -> Iterator[str]:
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), str):
            yield item
        elif isinstance(item, Mapping):
            pending += (*item.keys(), *item.values())
        elif isinstance(item, list | tuple):
            pending += item
