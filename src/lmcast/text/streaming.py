"""Turning tokens into text as they come, so that the pieces join to the whole."""

from collections.abc import Sequence
from functools import partial

from lmcast.text.tokenizer import Tokenizer

# What a decoder gives for the bytes of a character that is not complete.
_INCOMPLETE = "\ufffd"


class Detokenizer:
    """Decodes each new token behind the one before it, since that decides on a leading space."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int] = (), shown: frozenset[int] = frozenset()
    ) -> None:
        self._decode = partial(tokenizer.decode, shown=shown)
        self._window = list(prompt[-1:])
        if _INCOMPLETE in self._decode(self._window):
            self._window = list(prompt[-4:])  # a character is at most four byte tokens
            while self._decode(self._window).startswith(_INCOMPLETE):
                del self._window[0]
        self._settled = len(self._window)  # tokens at the window's start that are already shown
        self._shown = len(self._decode(self._window))

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        if text.endswith(_INCOMPLETE) or len(text) <= self._shown:
            return ""
        new = text[self._shown :]
        del self._window[: self._settled]
        self._settled, self._shown = len(self._window), len(self._decode(self._window))
        return new

    def flush(self) -> str:
        """What is still held back when no more tokens will come."""
        return self._decode(self._window)[self._shown :]


class StopFilter:
    """Passes text on, but holds back any end of it that might grow into a stop string.

    Once `until` has come, nothing stops the text.
    """

    def __init__(self, stops: Sequence[str], until: str | None = None) -> None:
        self._stops, self._until = [*stops, until] if until else list(stops), until
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        text, self._held = self._held + text, ""
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            if self._until and text.startswith(self._until, min(found)):
                self._stops = []
                return text
            self.stopped = True
            return text[: min(found)]
        for at in range(len(text)):
            if any(stop.startswith(text[at:]) for stop in self._stops):
                text, self._held = text[:at], text[at:]
                break
        return text

    def flush(self) -> str:
        return self._held
