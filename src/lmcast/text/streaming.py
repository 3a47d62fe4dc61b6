"""Turns tokens into text as they are generated, so that the pieces add up to the whole text."""

from collections.abc import Sequence
from functools import partial

from lmcast.text.tokenizer import Tokenizer

# What a decoder gives for the bytes of a character that is not complete.
_INCOMPLETE = "\ufffd"


class Detokenizer:
    """Decodes a stream of tokens incrementally. Only the special tokens in `shown` give text.

    Each new token is decoded together with those just before it, because they decide whether it
    keeps a leading space.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int] = (), shown: frozenset[int] = frozenset()
    ) -> None:
        self._decode = partial(tokenizer.decode, shown=shown)
        self._window = list(prompt[-1:])
        if _INCOMPLETE in self._decode(self._window):
            self._window = list(prompt[-4:])  # a character is at most four byte tokens
            while self._decode(self._window).startswith(_INCOMPLETE):
                del self._window[0]
        self._emitted_tokens = len(self._window)  # counted from the window's start
        self._emitted_characters = len(self._decode(self._window))

    def push(self, token: int) -> str:
        """Add a token, and return the text that it completes, which may be empty."""
        self._window.append(token)
        text = self._decode(self._window)
        if text.endswith(_INCOMPLETE) or len(text) <= self._emitted_characters:
            return ""
        new = text[self._emitted_characters :]
        del self._window[: self._emitted_tokens]
        self._emitted_tokens, self._emitted_characters = (
            len(self._window),
            len(self._decode(self._window)),
        )
        return new

    def flush(self) -> str:
        """Return the text that is still held back. Call it when no more tokens will come."""
        return self._decode(self._window)[self._emitted_characters :]


class StopFilter:
    """Ends a stream of text at the first stop string, which it then has as `found`.

    It holds back any suffix that might grow into a stop string.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found: str | None = None

    @property
    def held(self) -> int:
        """The number of characters that are held back, or that were cut off with a stop string."""
        return len(self._held)

    def push(self, text: str, is_last: bool = False) -> str:
        """Add text, and return what is safe to emit. With `is_last`, nothing is held back."""
        if not self._stops:
            return text
        text = self._held + text
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            cut, self.found = min(found)
        else:
            starts = range(0 if is_last else len(text))
            begun = (at for at in starts if any(s.startswith(text[at:]) for s in self._stops))
            cut = next(begun, len(text))
        self._held = text[cut:]
        return text[:cut]
