"""The steps of a compiled tokenizer, and their layout as the words that `c/steps.h` reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from lmcast.formats import Array

NONE = 2**32 - 1  # no token, and no value in a trie
SAME = 0x1FFFFF  # in a replacement, the character that is replaced
CODE_POINTS = 0x110000

_EMPTY = np.empty(0, np.uint32)


class StepKind(IntEnum):
    """What a step does with a piece of text, and which of its fields it reads."""

    ADDED = 0  # finds the added tokens in `words`; `classes` tells spaces and letters
    SPLIT = auto()  # cuts at the matches of the automaton in `classes`, `moves` and `limit`
    REPLACE = auto()  # puts its one string in the place of each such match
    MAP = auto()  # replaces each character by the string that `classes` gives it
    CLUSTERS = auto()  # replaces each match, or its characters, by the strings that `words` gives
    PREPEND = auto()  # puts its one string first
    BYTES = auto()  # replaces each byte of UTF-8 by its character in `numbers`
    ORDER = auto()  # sorts combining marks by their `classes`
    COMPOSE = auto()  # joins the `pairs` of characters that Unicode composes
    BPE = auto()  # `words` has the tokens, `pairs` each merge's rank, and `numbers` its result
    WORDPIECE = auto()  # its one string marks a token that continues a word
    UNIGRAM = auto()  # `numbers` has each token's score, as a double


class Option(IntEnum):
    """A bit of a step's options."""

    AT_START = 0  # a pattern matches, or a string is prepended, only at the start of the text
    ONCE = auto()  # nothing is prepended to a piece that begins so already
    INVERTS = auto()  # the delimiters are the gaps between the matches
    REMOVES = auto()  # delimiters are dropped
    JOINS_PREVIOUS = auto()  # a delimiter stays with the text before it
    JOINS_NEXT = auto()  # a delimiter stays with the text after it
    JOINS_ALIKE = auto()  # adjacent delimiters, or unknown characters, count as one
    HAS_BYTE_TOKENS = auto()  # `strings` has each byte's token, for unknown characters
    TAKES_WHOLE_WORDS = auto()  # a word that is a token needs no merges


class Classes(NamedTuple):
    """A value for each character: the first code point of each range, and the range's value."""

    firsts: Array = _EMPTY
    values: Array = _EMPTY

    @classmethod
    def of(cls, values: Array) -> "Classes":
        """Return the ranges of an array that has a value for every code point."""
        firsts = np.flatnonzero(np.r_[True, values[1:] != values[:-1]])
        return cls(firsts, values[firsts])


class Trie(NamedTuple):
    """A trie whose nodes are in breadth-first order, so that each node's children are adjacent."""

    labels: Array = _EMPTY
    children: Array = _EMPTY  # each node's first child, and then the number of nodes
    values: Array = _EMPTY

    @classmethod
    def of_texts(cls, values: dict[str, int]) -> "Trie":
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        return cls.of(code_points("".join(values)), lengths, np.array([*values.values()], np.int64))

    @classmethod
    def of_pairs(cls, values: dict[tuple[int, int], int]) -> "Trie":
        keys, found = np.array([*values], np.int64), np.array([*values.values()], np.int64)
        return cls.of(keys.ravel(), np.full(len(values), 2), found)

    @classmethod
    def of(cls, keys: Array, lengths: Array, values: Array) -> "Trie":
        """Build a trie, level by level, from distinct keys that lie end to end."""
        starts, nodes = np.cumsum(lengths) - lengths, np.zeros(len(lengths), np.int64)
        edges, count, longer = [np.zeros(0, np.int64)], 1, np.arange(len(lengths))
        for depth in range(lengths.max(initial=0)):
            longer = longer[lengths[longer] > depth]
            wanted = nodes[longer] << 32 | keys[starts[longer] + depth]  # a parent and a label
            level, indices = np.unique(wanted, return_inverse=True)
            nodes[longer], count = count + indices, count + len(level)
            edges.append(level)
        every, found = np.concatenate(edges), np.full(count, NONE)
        found[nodes] = values
        children = 1 + np.searchsorted(every >> 32, np.arange(count + 1))
        return cls(np.r_[0, every & NONE], children, found)


@dataclass(frozen=True)
class Step:
    """One step of a tokenizer. `StepKind` says what the fields mean for each kind."""

    kind: StepKind
    options: frozenset[Option] = frozenset()
    unknown: int = NONE  # the token for what the vocabulary lacks
    limit: int = 0  # an automaton's moves for each state, or the characters of the longest word
    classes: Classes = field(default_factory=Classes)
    moves: Array = field(default_factory=lambda: _EMPTY)
    words: Trie = field(default_factory=Trie)
    pairs: Trie = field(default_factory=Trie)
    strings: Sequence[Sequence[int]] = ()
    numbers: Array = field(default_factory=lambda: _EMPTY)

    def arrays(self) -> Iterator[Array]:
        """Yield the arrays in the order of C's `Step`."""
        yield from (*self.classes, self.moves, *self.words, *self.pairs)
        yield np.cumsum([0, *map(len, self.strings)])
        yield np.array([item for string in self.strings for item in string], np.uint32)
        yield self.numbers


def code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


def text_of(points: Array) -> str:
    return points.astype("<u4").tobytes().decode("utf-32-le")


def laid_out(steps: Sequence[Step]) -> bytes:
    """Return the tables: the number of steps, their records, and then their arrays."""
    record_words = 4 + 2 * len([*steps[0].arrays()])
    header, arrays = [len(steps)], []
    end = 1 + len(steps) * record_words
    for step in steps:
        header += step.kind, sum(1 << option for option in step.options), step.unknown, step.limit
        for array in step.arrays():
            padding = end % 2  # an array may hold doubles
            arrays += [np.zeros(padding), array]
            header += end + padding, len(array)
            end += padding + len(array)
    return b"".join(np.asarray(words).astype("<u4").tobytes() for words in (header, *arrays))
