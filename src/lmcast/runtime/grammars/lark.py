"""Builds a grammar in llguidance's dialect of Lark.

Its lexer is greedy and never backs up: a terminal goes on for as long as any terminal can. So where
two continuations share a beginning, each is one whole terminal.
"""

import json
from collections.abc import Iterable

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from lmcast.chat.scanner import pieces
from lmcast.chat.schemas import MOST_OPTIONAL
from lmcast.errors import UsageError
from lmcast.runtime.sampling import Sampling

ANY = "/(?s:.*)/"
EMPTY = '""'
# Optional whitespace. It is bounded, or a model that is forced off course may never end it.
SPACE = r"/( |\n{1,2}[ \t]{0,32})?/"
ANY_SPACE = r"/[ \t\r\n]*/"


class Lark:
    """A grammar's rules and terminals. Adding the same one again gives the same name."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []

    def __len__(self) -> int:
        return len(self._lines)

    def rule(self, *alternatives: str) -> str:
        """Add a rule that matches any of the alternatives, and return its name."""
        return self._named("rule", " | ".join(dict.fromkeys(alternatives)))

    def terminal(self, *parts: str) -> str:
        """Add a terminal that matches the parts one after another, and return its name."""
        return self._named("TERMINAL", " ".join(filter(None, parts)))

    def lazy(self, *parts: str) -> str:
        """Add a rule like a terminal, but which ends as soon as it matches, and return its name."""
        if (key := ("lazy", " ".join(parts))) not in self._names:
            self._names[key] = f"lazy{len(self._names)}"
            self.define(f"{self._names[key]}[lazy]", key[1])
        return self._names[key]

    def reserve(self, prefix: str = "rule") -> str:
        """Return a new name, for a rule that `define` gives its body later."""
        return self._names.setdefault(("", name := f"{prefix}{len(self._names)}"), name)

    def define(self, name: str, *alternatives: str) -> None:
        self._lines.append(f"{name}: " + "\n  | ".join(alternatives))

    def text(self, start: str) -> str:
        """Return the whole grammar. With forcing, a mark would be spelt without its own token."""
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])

    def _named(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = name = f"{prefix}{len(self._names)}"
            self.define(name, body)
        return self._names[prefix, body]


def literal(text: str) -> str:
    return json.dumps(text)


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(alternatives))})"


def mark(text: str, space: str = SPACE) -> str:
    """Return the expression for a mark, with optional `space` wherever a scanner allows it."""
    before, after = (space if end.isspace() else "" for end in (text[:1], text[-1:]))
    return f"{before} {f' {space} '.join(map(literal, pieces(text))) or EMPTY} {after}"


def without(*texts: str) -> str:
    """Return the expression for any text that contains none of these."""
    return f"({ANY} & ~({ANY} {either(map(literal, texts))} {ANY}))" if texts else ANY


def matcher_of(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    """Compile a grammar. An optional property takes four of the parser's items."""
    limits = LLParserLimits(max_items_in_row=5 * MOST_OPTIONAL)
    return LLMatcher(vocabulary, grammar, log_level=0, limits=limits)


def fault_of(expression: str) -> str:
    """Return why llguidance cannot compile an expression, or "" if it can."""
    error = LLMatcher.validate_grammar(f"start: {expression}")
    return error and _reason_of(error)


def require_sound(matcher: LLMatcher, sampling: Sampling) -> None:
    """Raise UsageError if a matcher has failed. The message names what the request asked for."""
    if matcher.is_error():
        schema = "the JSON schema" if sampling.has_format else "the tools' schemas"
        subject = "the grammar" if sampling.grammar else schema
        raise UsageError(f"{subject} cannot be enforced: {_reason_of(matcher.get_error())}")


def _reason_of(error: str) -> str:
    """Return the gist of one of llguidance's errors, without the grammar that it quotes."""
    lines = error.strip().splitlines()
    causes = (line.removeprefix("error:") for line in lines if line.startswith("error:"))
    reason = "".join([lines[0], *causes])
    if "coerce_one_of" in reason:
        return "the alternatives of a oneOf may overlap; use anyOf"
    if "symbols.len()" in reason:
        return "it needs more than the limit of 65,535 symbols"
    return reason[:300]
