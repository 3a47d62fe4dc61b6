"""Compiles SentencePiece's precompiled map of characters, as `tokenizers` applies it.

The map is the size of a double-array trie, that trie, and the replacements, each ended by a zero.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from tokenizers import normalizers

from lmcast.formats import Array
from lmcast.native.text.automaton import searching
from lmcast.native.text.characters import EVERY, between, matching, remembered, set_of
from lmcast.native.text.patterns import Characters, Choice, Pattern, Repeat, Series, literal
from lmcast.native.text.tables import Step, StepKind, Trie, code_points, text_of

_LONGEST_KEY = 5  # bytes; `tokenizers` looks up no longer cluster
_HAS_LEAF, _IS_LEAF = 1 << 8, 1 << 31

# The consonants and the viramas of Unicode's rule for Indic conjuncts.
_CONSONANTS = (
    r"[\p{Lo}&&[\u0915-\u0939\u0958-\u095f\u0978-\u097f\u0995-\u09b9\u09dc-\u09df\u09f0\u09f1"
    r"\u0a95-\u0ab9\u0af9\u0b15-\u0b39\u0b5c-\u0b5f\u0b71\u0c15-\u0c39\u0c58-\u0c5a\u0d15-\u0d3a]]"
)
_VIRAMAS = "\u094d\u09cd\u0acd\u0b4d\u0c4d\u0d4d"


def charsmap_step(charsmap: bytes) -> Step:
    replacements = dict(_entries(charsmap))
    return replace(
        searching(StepKind.CLUSTERS, _cluster()),
        words=Trie.of_texts({key: index for index, key in enumerate(replacements)}),
        strings=[code_points(text).tolist() for text in replacements.values()],
    )


def _entries(charsmap: bytes) -> Iterator[tuple[str, str]]:
    """Yield each short key that has no other as its prefix, with its replacement."""
    size = int.from_bytes(charsmap[:4], "little")
    units = np.frombuffer(charsmap, "<u4", size // 4, 4).astype(np.int64)
    offsets, labels = units >> 10 << ((units & 512) >> 6), np.arange(1, 256)
    keys, nodes = [b""], offsets[:1]
    for _ in range(_LONGEST_KEY):
        places = np.minimum(nodes[:, None] ^ labels, len(units) - 1)
        rows, columns = np.nonzero(units[places] & (_IS_LEAF | 255) == labels)
        keys = [keys[row] + bytes([column + 1]) for row, column in zip(rows, columns, strict=True)]
        found = places[rows, columns]
        nodes, ends = found ^ offsets[found], units[found] & _HAS_LEAF > 0
        for index in np.flatnonzero(ends):
            start = 4 + size + (units[nodes[index]] & ~_IS_LEAF)
            yield keys[index].decode(), charsmap[start : charsmap.index(0, start)].decode()
        keys, nodes = [keys[index] for index in np.flatnonzero(~ends)], nodes[~ends]


def _cluster() -> Pattern:
    """Return the pattern of a grapheme cluster, less the rules for Hangul and for flags.

    Those join only characters that no map replaces, and so change nothing.
    """
    extends, prepends = _extending(), _prepended()
    controls = matching(r"[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]") & ~extends & ~prepends
    marks = Repeat(Characters(extends & matching(r"[\p{Grapheme_Extend}\p{Sk}\u200d]")), 0)

    def chain(member: str, links: str, after_link: Pattern) -> Pattern:
        one = Characters(matching(member))
        return Series((one, Repeat(Series((marks, Characters(set_of(links)), after_link, one)), 1)))

    emoji = chain(r"\p{Extended_Pictographic}", "\u200d", Series(()))
    core = Choice((emoji, chain(_CONSONANTS, _VIRAMAS, marks), Characters(~controls)))
    usual = Series((Repeat(Characters(prepends), 0), core, Repeat(Characters(extends), 0)))
    return Choice((literal("\r\n"), Characters(controls), usual))


@remembered(bool)
def _extending() -> Array:
    """Return the characters that join the one before them."""
    return ~set_of(_with_a_dropped(between("\na", EVERY, ""))) & ~set_of("a")


@remembered(bool)
def _prepended() -> Array:
    """Return the characters that the next one joins."""
    others = EVERY[EVERY != 0x301]
    left = code_points(_with_a_dropped(between("\n", others, "a\u0301")))
    return set_of(text_of(left[np.flatnonzero(left == 0x301) - 1]))


def _with_a_dropped(rows: Array) -> str:
    """Apply a map whose one key is "a". It drops the whole of a short cluster that begins so."""
    units, node = np.zeros(1024, "<u4"), 256 ^ ord("a")
    units[[0, node, 512]] = 256 << 10, (node ^ 512) << 10 | _HAS_LEAF | ord("a"), _IS_LEAF
    charsmap = units.nbytes.to_bytes(4, "little") + units.tobytes() + b"\0"
    return str(normalizers.Precompiled(charsmap).normalize_str(text_of(rows)))
