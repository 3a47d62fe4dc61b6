"""What goes around the texts that an embedder or a reranker reads."""

from collections.abc import Mapping

from lmcast.text.template import Message
from lmcast.text.tokenizer import Tokenizer


def passage_messages(prompt: str, turns: Mapping[str, str], as_parts: bool) -> list[Message]:
    """Return the messages for a chat template: any prompt, and then each role's text."""
    texts = {**({"system": prompt} if prompt else {}), **turns}
    return [
        {"role": role, "content": [{"type": "text", "text": text}] if as_parts else text}
        for role, text in texts.items()
    ]


def prompt_length(tokenizer: Tokenizer, prompt: str) -> int:
    """Return how many tokens at a text's start belong to its prompt."""
    frame, (ids,) = tokenizer.frame(is_pair=False), tokenizer.encode_many([prompt])
    return len(frame) + len(ids) - bool(frame.after) if prompt else 0
