"""Grammars for structured output and tool calls, and the masks that hold an answer to them.

They run on `llguidance`. Every other module of this package is imported through this one.
"""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from lmcast.bundle.manifest import Manifest
from lmcast.chat.reader import AnswerForm
from lmcast.errors import UsageError, needing_extra
from lmcast.formats import Array
from lmcast.runtime.sampling import Sampling
from lmcast.text.tokenizer import Tokenizer

with needing_extra("serve", "llguidance", "structured output, and calling tools,"):
    from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

    from lmcast.runtime.grammars.answers import grammars_of
    from lmcast.runtime.grammars.lark import matcher_of, require_sound
    from lmcast.runtime.grammars.worker import tried_grammars_of

# In seconds of CPU time. A usual grammar takes well under a millisecond for a token.
_ALLOWANCE, _SECONDS_PER_TOKEN = 1.0, 0.01


class Constraint:
    """The grammars that an answer may still fit, and how far it has got through each.

    An ambiguous grammar takes longer for each token than for the last, and the whole batch waits
    for it. So a stranger's has an `allowance` of seconds, which each token adds a little to.
    """

    def __init__(self, matchers: list[LLMatcher], sampling: Sampling, allowance: float) -> None:
        self._matchers, self._sampling = matchers, sampling
        self._allowance = self._left = allowance
        self._check()

    def copy(self) -> "Constraint":
        matchers = [matcher.deep_copy() for matcher in self._matchers]
        return Constraint(matchers, self._sampling, self._allowance)

    def mask(self, logits: Array, spared: Array | None = None) -> None:
        """Set to minus infinity the logits of the tokens that may not come next, if not spared."""
        masks = (np.frombuffer(matcher.compute_bitmask(), np.uint8) for matcher in self._matchers)
        self._left = min(self._left + _SECONDS_PER_TOKEN, self._allowance)
        with self._timed():
            bits = reduce(np.bitwise_or, masks)
        self._check()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        if spared is not None:
            allowed[spared] = True
        np.copyto(logits, -np.inf, where=~allowed)

    def allows(self, tokens: list[int]) -> bool:
        """Return whether some tokens may come next."""
        return any(matcher.validate_tokens(tokens) == len(tokens) for matcher in self._matchers)

    def accept(self, token: int) -> bool:
        """Advance by a token that was drawn, and return whether nothing may follow it."""
        if len(matchers := self._matchers) > 1:
            self._matchers = [m for m in matchers if m.validate_tokens([token])] or matchers
        with self._timed():
            for matcher in self._matchers:
                matcher.consume_token(token)
        self._check()
        return all(matcher.is_stopped() for matcher in self._matchers)

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.thread_time()
        yield
        self._left -= time.thread_time() - start
        if self._left < 0:
            raise UsageError(
                "the schema or grammar is too ambiguous: following one may take at most "
                f"{_SECONDS_PER_TOKEN * 1000:g} ms a token, and {_ALLOWANCE:g} second more"
            )

    def _check(self) -> None:
        for matcher in self._matchers:
            require_sound(matcher, self._sampling)


@dataclass(frozen=True)
class _Tokens:
    """A vocabulary in the form that `llguidance.TokenizerWrapper` takes."""

    plain: LLTokenizer
    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return self.plain.tokenize_bytes(text)


class Grammars:
    """Compiles grammars for one model's vocabulary. Those of strangers are first tried apart."""

    def __init__(
        self, tokenizer: Tokenizer, manifest: Manifest, for_strangers: bool = False
    ) -> None:
        self._grammars_of = tried_grammars_of if for_strangers else grammars_of
        self._allowance = _ALLOWANCE if for_strangers else math.inf
        self._tokenizer, self._manifest = tokenizer, manifest
        self._size = max(manifest.vocabulary, tokenizer.size)
        self._marked: dict[frozenset[int], LLTokenizer] = {}

    def constraint(self, form: AnswerForm | None, sampling: Sampling) -> Constraint:
        """Compile the grammar of an answer that has a format, or tools, or both."""
        form = form or AnswerForm()
        grammars = self._grammars_of(form, sampling)
        has_marks = form.tokens or form.marks or form.notations
        vocabulary = self._with_marks_as_text(form.tokens) if has_marks else self._plain
        matchers = [matcher_of(vocabulary, grammar) for grammar in grammars]
        constraint = Constraint(matchers, sampling, self._allowance)
        if sampling.has_format and form.begun:
            if not constraint.allows(begun := vocabulary.greedy_tokenize(form.begun)):
                raise UsageError("the message that is to be continued does not fit the format")
            for token in begun:
                constraint.accept(token)
        return constraint

    @cached_property
    def _plain(self) -> LLTokenizer:
        ends = self._manifest.end_tokens or None
        try:
            return LLTokenizer(self._tokenizer.definition, self._size, ends)
        except ValueError as cause:
            raise UsageError(f"structured output cannot use this tokenizer: {cause}") from cause

    def _with_marks_as_text(self, marks: frozenset[int]) -> LLTokenizer:
        """Return a vocabulary in which just the tokens that give text match text in a grammar.

        The grammar then sees what the answer's reader sees, however the model spells a mark.
        """
        if marks not in self._marked:
            plain, ends = self._plain, self._manifest.end_tokens
            silent = (self._tokenizer.special_ids - marks).union(ends)
            tokens = [plain.decode_bytes([id]) for id in range(self._tokenizer.size)]
            tokens += [b""] * (self._size - len(tokens))
            given = _Tokens(plain, tokens, sorted(silent), plain.eos_token)
            self._marked[marks] = LLTokenizer(TokenizerWrapper(given), None, ends or None)
        return self._marked[marks]
