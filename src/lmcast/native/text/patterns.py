"""Parses the regular expressions of tokenizers, which are in Oniguruma's syntax."""

import re
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

from lmcast.formats import Array
from lmcast.native.text import NotExact
from lmcast.native.text.characters import matching, set_of


@dataclass(frozen=True, eq=False)
class Characters:
    """Takes one character of a set."""

    members: Array


@dataclass(frozen=True, eq=False)
class Ahead:
    """Takes nothing, and requires that a character of a set comes next, or perhaps the end."""

    members: Array
    allows_end: bool


@dataclass(frozen=True)
class Series:
    items: tuple["Pattern", ...]


@dataclass(frozen=True)
class Choice:
    """Takes the first alternative with which the whole pattern matches."""

    items: tuple["Pattern", ...]


@dataclass(frozen=True)
class Repeat:
    item: "Pattern"
    least: int
    most: int | None = None
    is_lazy: bool = False


Pattern: TypeAlias = Characters | Ahead | Series | Choice | Repeat

_ESCAPE = re.compile(
    r"\\(?:[pPx]\{[^}]*\}|u[0-9A-Fa-f]{4}|x[0-7][0-9A-Fa-f]|[sSdDwWhHtnrfv]|[^0-9A-Za-z])"
)
_COUNTS = re.compile(r"\{(?:(\d+)|(\d+),(\d*)|,(\d+))\}")
_SIGNS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
_LONGEST = 5000  # characters; the longest real patterns have a fifth of that


def literal(text: str) -> Pattern:
    return Series(tuple(Characters(set_of(character)) for character in text))


def parse(source: str) -> Pattern:
    """Return a pattern's tree. Raise NotExact for a construct that no automaton here can match."""
    parser = _Parser(source)
    try:
        pattern = parser.choice(ignores_case=False) if len(source) <= _LONGEST else None
    except RecursionError:
        pattern = None
    if pattern is None or parser.rest:
        parser.refuse()
    return pattern


class _Parser:
    """A recursive descent, which takes what it has read off `rest`."""

    def __init__(self, source: str) -> None:
        self.rest, self._sets = source, dict[str, Characters]()

    def refuse(self) -> NoReturn:
        raise NotExact(f"its pattern cannot be made an automaton, near {self.rest[:20]!a}")

    def choice(self, ignores_case: bool) -> Pattern:
        alternatives = [self._series(ignores_case)]
        while self._skip("|"):
            alternatives.append(self._series(ignores_case))
        return Choice(tuple(alternatives)) if alternatives[1:] else alternatives[0]

    def _series(self, ignores_case: bool) -> Pattern:
        items = []
        while self.rest and self.rest[0] not in "|)":
            items.append(self._repeated(self._atom(ignores_case)))
        return items[0] if len(items) == 1 else Series(tuple(items))

    def _repeated(self, item: Pattern) -> Pattern:
        if counts := _COUNTS.match(self.rest):
            self._take(counts.end())
            exact, least, most = counts[1], counts[2] or 0, counts[3] or counts[4]
            if exact:
                return self._repeated(Repeat(item, int(exact), int(exact)))
            limit = int(most) if most else None
            return self._repeated(Repeat(item, int(least), limit, self._skip("?")))
        if self.rest[:1] not in _SIGNS:
            return item
        fewest, limit = _SIGNS[self._take(1)]
        if not self._skip("+"):
            return self._repeated(Repeat(item, fewest, limit, self._skip("?")))
        no_more = self._ahead(item, is_negated=True)  # a possessive repeat gives nothing back
        return Choice((item, no_more)) if limit else Series((Repeat(item, fewest), no_more))

    def _atom(self, ignores_case: bool) -> Pattern:
        if self._skip("$"):
            return Ahead(set_of("\n"), allows_end=True)
        if self._skip("\\z"):
            return Ahead(set_of(""), allows_end=True)
        if self.rest[0] == "(":
            return self._group(ignores_case)
        escape = _ESCAPE.match(self.rest)
        if self.rest[0] in "^\\" and not escape:
            self.refuse()
        source = self._take(escape.end() if escape else self._class_length())
        if len(source) == 1 and source != "." and not ignores_case:
            return Characters(set_of(source))
        source = f"(?i:{source})" if ignores_case else source
        if source not in self._sets:
            self._sets[source] = Characters(matching(source))
        return self._sets[source]

    def _group(self, ignores_case: bool) -> Pattern:
        opening = next(filter(self._skip, ("(?:", "(?i:", "(?=", "(?!", "(")))
        if self.rest.startswith("?"):
            self.refuse()
        inner = self.choice(ignores_case or opening == "(?i:")
        if not self._skip(")"):
            self.refuse()
        return self._ahead(inner, opening == "(?!") if opening in ("(?=", "(?!") else inner

    def _ahead(self, item: Pattern, is_negated: bool) -> Ahead:
        if not isinstance(item, Characters):
            self.refuse()
        return Ahead(item.members ^ is_negated, allows_end=is_negated)

    def _class_length(self) -> int:
        """Return the length of the bracketed class that comes next, or 1 if none does."""
        depth = 0
        for token in re.finditer(r"\[\^?\]?|\\.|.", self.rest, re.DOTALL):
            depth += token[0].startswith("[") - (token[0] == "]" and depth > 0)
            if not depth:
                return token.end()
        self.refuse()

    def _take(self, count: int) -> str:
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken

    def _skip(self, text: str) -> bool:
        return self.rest.startswith(text) and bool(self._take(len(text)))
