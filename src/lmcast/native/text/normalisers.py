"""Compiles the normaliser of a `tokenizer.json` into steps."""

import base64
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from tokenizers import Tokenizer, normalizers

from lmcast.formats import Array
from lmcast.native.text import NotExact
from lmcast.native.text.automaton import searching
from lmcast.native.text.characters import (
    EVERY,
    between,
    combining_classes,
    remembered,
    set_of,
    spaces,
)
from lmcast.native.text.charsmap import charsmap_step
from lmcast.native.text.patterns import Ahead, Characters, Pattern, Repeat, Series, literal, parse
from lmcast.native.text.tables import (
    CODE_POINTS,
    SAME,
    Classes,
    Option,
    Step,
    StepKind,
    Trie,
    code_points,
    text_of,
)
from lmcast.text.tokenizer import BYTE_SYMBOLS

Json: TypeAlias = dict[str, Any]

# Stands between the characters of a probe. No normaliser changes it, or turns another into it.
_SEPARATOR = "\u2400"


def normaliser_steps(given: Json | None) -> Iterator[Step]:
    match given:
        case None:
            pass
        case {"type": "Sequence", "normalizers": inner}:
            yield from (step for each in inner for step in normaliser_steps(each))
        case {"type": "NFD" | "NFKD" | "NFC" | "NFKC" as form}:
            classes = Classes.of(combining_classes())
            yield _mapping({"type": form[:-1] + "D"})
            yield Step(StepKind.ORDER, classes=classes)
            if form.endswith("C"):
                rows = _compositions().reshape(-1, 3).tolist()
                pairs = Trie.of_pairs({(first, second): both for first, second, both in rows})
                yield Step(StepKind.COMPOSE, classes=classes, pairs=pairs)
        case {"type": "Lowercase" | "StripAccents" | "Nmt"}:
            yield _mapping(given)
        case {"type": "BertNormalizer"}:
            yield from _bert(given)
        case {"type": "Replace", "pattern": pattern, "content": content}:
            yield replacing(pattern_of(pattern), content)
        case {"type": "Prepend", "prepend": text}:
            yield prepending(text)
        case {"type": "Strip", "strip_left": left, "strip_right": right}:
            run = Repeat(Characters(spaces()), 1)
            if left:
                yield replace(replacing(run, ""), options=frozenset({Option.AT_START}))
            if right:
                yield replacing(Series((run, Ahead(set_of(""), allows_end=True))), "")
        case {"type": "Precompiled", "precompiled_charsmap": charsmap}:
            yield charsmap_step(base64.b64decode(charsmap))
        case {"type": "ByteLevel"}:
            yield to_bytes()
        case _:
            raise NotExact(f"it has the normaliser {given['type']}")


def pattern_of(given: Json) -> Pattern:
    return parse(given["Regex"]) if "Regex" in given else literal(given["String"])


def replacing(pattern: Pattern, content: str) -> Step:
    return replace(searching(StepKind.REPLACE, pattern), strings=[[*map(ord, content)]])


def prepending(text: str, *options: Option) -> Step:
    return Step(StepKind.PREPEND, frozenset(options), strings=[[*map(ord, text)]])


def to_bytes() -> Step:
    return Step(StepKind.BYTES, numbers=code_points("".join(BYTE_SYMBOLS)))


def normaliser_of(given: Json | None) -> normalizers.Normalizer:
    """Return the library's own normaliser for a definition."""
    steps = {"type": "Sequence", "normalizers": [given] if given else []}
    model = {"type": "BPE", "vocab": {}, "merges": []}
    tokenizer = Tokenizer.from_str(json.dumps({"normalizer": steps, "model": model}))
    found: normalizers.Normalizer = tokenizer.normalizer
    return found


def _bert(given: Json) -> Iterator[Step]:
    """Yield the steps of BERT's normaliser. Dropping accents begins with a decomposition."""
    strips = given["lowercase"] if given["strip_accents"] is None else given["strip_accents"]
    yield _mapping(given | {"lowercase": False, "strip_accents": False})
    if strips:
        yield from normaliser_steps({"type": "NFD"})
    yield _mapping(
        given | {"clean_text": False, "handle_chinese_chars": False, "strip_accents": strips}
    )


def _mapping(given: Json) -> Step:
    """Return the step for a normaliser that rewrites each character alone."""
    changes, values = _changes(json.dumps(given)).tolist(), np.zeros(CODE_POINTS, np.uint32)
    strings: dict[tuple[int, ...], int] = {(SAME,): 0}
    at = 0
    while at < len(changes):
        character, end = changes[at], at + 2 + changes[at + 1]
        string = tuple(SAME if each == character else each for each in changes[at + 2 : end])
        values[character], at = strings.setdefault(string, len(strings)), end
    return Step(StepKind.MAP, classes=Classes.of(values), strings=list(strings))


@remembered(np.uint32)
def _changes(definition: str) -> Array:
    """Return each character that a normaliser changes, the length of its result, and the result."""
    characters = EVERY[ord(_SEPARATOR) != EVERY]
    probe = text_of(between("", characters, _SEPARATOR))
    results = normaliser_of(json.loads(definition)).normalize_str(probe).split(_SEPARATOR)
    changed = (pair for pair in zip(probe[::2], results[:-1], strict=True) if pair[0] != pair[1])
    return np.array([n for old, new in changed for n in (ord(old), len(new), *map(ord, new))])


@remembered(np.uint32)
def _compositions() -> Array:
    """Return each two characters that compose, and what they compose to."""
    compose, decompose = normalizers.NFC().normalize_str, normalizers.NFD().normalize_str
    found = []
    for character in text_of(EVERY[~set_of(decompose(text_of(EVERY)))[EVERY]]):
        if compose(character) == character:
            parts = decompose(character)
            found.append(compose(parts[:-1]) + parts[-1] + character)
    return code_points("".join(found))
