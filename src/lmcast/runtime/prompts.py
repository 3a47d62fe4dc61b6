"""From any kind of prompt to token ids that are safe to hand to native code."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from lmcast.errors import UsageError
from lmcast.text.template import Message
from lmcast.text.tokenizer import Tokenizer

Prompt: TypeAlias = str | Sequence[int] | Sequence[Message]


class PromptTooLong(UsageError):
    def __init__(self, size: str, context: int) -> None:
        super().__init__(
            f"the prompt is too long: it has {size}, and the context is {context} tokens; "
            "shorten it, or compile with a larger --context"
        )


def encode(
    prompt: Prompt, tokenizer: Tokenizer | None, vocabulary: int, context: int | None
) -> list[int]:
    """The ids, checked against the vocabulary and, if one is given, the context."""
    items: Any = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
    if not isinstance(items, str | list | tuple | range):
        raise UsageError(
            "a prompt is a str, a list of token ids or a list of messages, "
            f"not {type(items).__name__}"
        )
    if not items:
        raise UsageError("the prompt is empty")
    if isinstance(items, str) or isinstance(items[0], Mapping):
        items = _encode_text(items, tokenizer, context)
    if context is not None and len(items) > context:
        raise PromptTooLong(f"{len(items)} tokens", context)
    for id in items:
        if isinstance(id, bool) or not isinstance(id, int | np.integer):
            raise UsageError(f"the prompt holds {id!r}, which is neither a token id nor a message")
        if not 0 <= id < vocabulary:
            raise UsageError(
                f"token id {id} is out of range: the vocabulary has 0 to {vocabulary - 1}"
            )
    return [int(id) for id in items]


def _encode_text(prompt: Any, tokenizer: Tokenizer | None, context: int | None) -> list[int]:
    if tokenizer is None:
        raise UsageError(
            "this model's checkpoint had no tokenizer.json, so it takes only token ids"
        )
    if isinstance(prompt, str):
        text = prompt
    elif tokenizer.template:
        text = tokenizer.template.render(prompt)
    else:
        raise UsageError("this model has no chat template; give it raw text")
    # Refuse hopeless text before tokenizing it. The first test spares short text the second.
    if context and len(text) > 16 * context and len(text) > tokenizer.longest_token * context:
        raise PromptTooLong(f"{len(text):,} characters", context)
    # A template writes its own special tokens.
    ids = tokenizer.encode(text, add_special=isinstance(prompt, str))
    if not ids:
        raise UsageError("the prompt is empty: its text gives no tokens")
    return ids
