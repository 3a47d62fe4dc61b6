"""Grammars for structured output and tool calls, and the masks that hold an answer to them.

They run on `llguidance`. Every other module of this package is imported through this one.
"""

import json
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lmcast.bundle.manifest import Manifest
from lmcast.chat.reader import AnswerForm
from lmcast.errors import UsageError, needing_extra
from lmcast.formats import Array
from lmcast.runtime.sampling import Sampling
from lmcast.text.tokenizer import Tokenizer

with needing_extra("serve", "llguidance", "structured output, and calling tools,"):
    from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

    from lmcast.runtime.grammars.answers import answer_grammar
    from lmcast.runtime.grammars.formats import format_grammar
    from lmcast.runtime.grammars.lark import reason_of


class Constraint:
    """A grammar, and how far one answer has got through it. `subject` names it in errors."""

    def __init__(self, matcher: LLMatcher, subject: str) -> None:
        self._matcher, self._subject = matcher, subject
        self._check()

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._subject)

    def mask(self, logits: Array, spared: Array | None = None) -> None:
        """Set to minus infinity the logits of the tokens that may not come next, if not spared."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        if spared is not None:
            allowed[spared] = True
        np.copyto(logits, -np.inf, where=~allowed)

    def allows(self, tokens: list[int]) -> bool:
        """Return whether some tokens may come next."""
        return self._matcher.validate_tokens(tokens) == len(tokens)

    def accept(self, token: int) -> bool:
        """Advance by a token that was drawn, and return whether the grammar lets nothing follow."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = reason_of(self._matcher.get_error())
            raise UsageError(f"{self._subject} cannot be enforced: {reason}")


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
    """Compiles grammars for one model's vocabulary."""

    def __init__(self, tokenizer: Tokenizer, manifest: Manifest) -> None:
        self._tokenizer, self._manifest = tokenizer, manifest
        self._size = max(manifest.vocabulary, tokenizer.size)
        self._marked: dict[frozenset[int], LLTokenizer] = {}

    def constraint(self, form: AnswerForm | None, sampling: Sampling) -> Constraint:
        """Compile the grammar of an answer that has a format, or tools, or both."""
        form, grammars = form or AnswerForm(), []
        subject = "the grammar" if sampling.grammar else "the JSON schema"
        if sampling.grammar and form.marks and form.marks.end in sampling.grammar:
            form = replace(form, marks=None)  # the user's grammar has the thought in it
        if text := format_grammar(sampling):
            grammars.append({"name": "text", "lark_grammar": text})
        if form.marks or form.notations:
            grammars.insert(0, {"lark_grammar": answer_grammar(form, "@text" if text else None)})
        has_marks = form.tokens or form.marks or form.notations
        vocabulary = self._with_marks_as_text(form.tokens) if has_marks else self._plain
        matcher = LLMatcher(vocabulary, json.dumps({"grammars": grammars}), log_level=0)
        constraint = Constraint(matcher, subject if text else "the tools' schemas")
        if text and form.begun:
            if not constraint.allows(begun := vocabulary.greedy_tokenize(form.begun)):
                raise UsageError(f"the message that is to be continued does not fit {subject}")
            matcher.consume_tokens(begun)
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
