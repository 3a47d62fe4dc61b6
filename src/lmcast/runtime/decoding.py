"""Turns the tokens of one answer into its thought, its text and its calls, as they are drawn."""

from collections import deque
from collections.abc import Sequence

from lmcast.chat.reader import AnswerForm, AnswerReader, Reading
from lmcast.runtime.sampling import Logprob, Sampling
from lmcast.text.streaming import Detokenizer, StopFilter
from lmcast.text.tokenizer import Tokenizer


class Decoder:
    """The text side of one generation. A raw prompt has no `form`, and its answer is all text.

    A stop string applies only to the answer's text, and never to JSON. But one that holds a token
    such as `<|im_start|>`, or a thought's end, applies wherever that is written.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        form: AnswerForm | None,
        sampling: Sampling,
    ) -> None:
        self._tokenizer, self._form = tokenizer, form
        has_schema = sampling.response_format.answer_schema is not None
        must_call = bool(form and form.tool_use.is_required)
        stops = () if has_schema or must_call else sampling.stop
        added = tokenizer.added_tokens if stops else {}
        tokens = {text: id for text, id in added.items() if any(text in stop for stop in stops)}
        marks = [*tokens, *([form.marks.end] if form and form.marks else ())]
        anywhere = [stop for stop in stops if any(mark in stop for mark in marks)]
        self._stops = StopFilter(anywhere), StopFilter([s for s in stops if s not in anywhere])

        shown = form.tokens if form else frozenset()
        self.silent = tokenizer.special_ids - shown  # they give no text
        # These do, but only for the stop strings to see.
        self._stop_tokens = {text: id for text, id in tokens.items() if id in self.silent}
        self._detokenizer = Detokenizer(tokenizer, prompt, shown.union(self._stop_tokens.values()))
        is_read = form and (form.marks or form.notations)
        is_free = not (has_schema or sampling.grammar)
        self._reader = AnswerReader(form, is_free) if form and is_read else None
        self._budget = sampling.reasoning_budget if form and form.may_think else 0
        self.reasoning_tokens = 0

        self._length = self._latest = 0  # the characters that all tokens have given, and the last
        self._unlisted: deque[tuple[int, int, Logprob]] = deque()  # with their start and end

    @property
    def stop_string(self) -> str | None:
        """The stop string that has ended the answer, if one has."""
        return self._stops[0].found or self._stops[1].found

    @property
    def is_in_free_text(self) -> bool:
        """Whether a `silent` token may come next, even if the answer has a grammar."""
        return bool(self._reader and self._reader.is_in_free_text)

    def push(self, token: int, is_end: bool, is_last: bool) -> Reading:
        """Add a token, and return what it completes. An end token gives no text."""
        (anywhere, in_text), reader = self._stops, self._reader
        text = "" if is_end else self._detokenizer.push(token)
        if is_last:
            text += self._detokenizer.flush()
        self._latest = len(text)
        self._length += len(text)
        text = anywhere.push(text, is_last)
        for silent in self._stop_tokens:
            text = text.replace(silent, "")
        is_last = is_last or anywhere.found is not None
        self.reasoning_tokens += bool(reader and reader.is_thinking)
        reading = reader.push(text, is_last) if reader else Reading(text=text)
        reading.text = in_text.push(reading.text, is_last or bool(reading.calls))
        if in_text.found:
            reading.calls.clear()
        return reading

    def listed(self, logprob: Logprob, reading: Reading, is_last: bool) -> list[Logprob]:
        """Take the last token's `logprob`, and return those of the tokens that spell the new text.

        A token that gives no text counts with the text that follows it, or that it ends. Each token
        has a range of all the characters so far. The new text is the last of them before those that
        are held back: with `Hi| th|ere` and the stop string "the", it is "Hi ", of two tokens.
        """
        self._unlisted.append((self._length - self._latest, self._length, logprob))
        held = sum(stops.held for stops in self._stops) + (self._reader.held if self._reader else 0)
        end = self._length - held
        start, found = end - len(reading.text), []
        is_all = is_last and not (held or (self._reader and self._reader.is_thinking))
        while self._unlisted and (is_all or self._unlisted[0][0] < end):
            first, last, entry = self._unlisted.popleft()
            if first >= start or (last > start and reading.text):
                found.append(entry)
        return found

    def closing_tokens(self) -> list[int]:
        """Return the tokens that end the thought, if it has used up its budget, or else none."""
        is_spent = self._budget is not None and self.reasoning_tokens >= self._budget
        if not (is_spent and self._reader and self._reader.is_thinking):
            return []
        assert self._form and self._form.marks
        marks = self._form.marks
        text = marks.closing
        if marks.channels:
            text += marks.channels.speaker
            text += "" if self._form.notations else marks.channels.text_headers[0]
        if self._detokenizer.flush():  # a character must be finished first
            return []
        tokens = self._tokenizer.encode(text, add_special=False)
        return [id for id in tokens if self._tokenizer.bytes_of(id) != b" "]  # some add a space
