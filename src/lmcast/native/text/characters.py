"""What `tokenizers` takes each character to be, found by running it on all of them.

Its libraries know different versions of Unicode, and Python knows yet another, so no table that
is built from Python's would be exact. A set of characters is an array with a bool for each.
"""

import zlib
from collections.abc import Callable
from functools import cache, wraps
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers

from lmcast.cache import BuildCache, key_of
from lmcast.files import cache_folder
from lmcast.formats import Array
from lmcast.native.text.tables import CODE_POINTS, code_points, text_of

Probe: TypeAlias = Callable[..., Array]

# All code points but the surrogates, which no text holds.
EVERY = np.r_[:0xD800, 0xE000:CODE_POINTS].astype(np.uint32)


def remembered(dtype: type) -> Callable[[Probe], Probe]:
    """Keep a probe's results in the build cache, since each takes up to a second."""

    def decorate(probe: Probe) -> Probe:
        @wraps(probe)
        def fetch(*arguments: str) -> Array:
            def build() -> bytes:
                return zlib.compress(probe(*arguments).astype(dtype).tobytes(), 1)

            key = key_of(probe.__name__, arguments, tokenizers.__version__)
            stored = BuildCache(cache_folder() / "kernels").fetch(key, build)
            return np.frombuffer(zlib.decompress(stored), dtype)

        return fetch

    return decorate


def set_of(text: str) -> Array:
    members = np.zeros(CODE_POINTS, bool)
    members[code_points(text)] = True
    return members


@remembered(bool)
def matching(pattern: str) -> Array:
    """Return the characters that a pattern for one character matches, in Oniguruma's syntax."""
    return ~set_of(normalizers.Replace(Regex(f"(?:{pattern})+"), "").normalize_str(_every_text()))


@remembered(bool)
def spaces() -> Array:
    return ~set_of("".join(_pieces(pre_tokenizers.WhitespaceSplit())))


@remembered(bool)
def punctuation() -> Array:
    return ~set_of("".join(_pieces(pre_tokenizers.Punctuation("removed"))))


@remembered(bool)
def digits() -> Array:
    return set_of("".join(_pieces(pre_tokenizers.Digits(individual_digits=False))[1::2]))


@remembered(bool)
def word_characters() -> Array:
    splitter = pre_tokenizers.Whitespace()
    runs = (run for run in _pieces(splitter) if len(splitter.pre_tokenize_str("a" + run[0])) == 1)
    return set_of("".join(runs))


@remembered(np.uint8)
def combining_classes() -> Array:
    """Return a rank for each combining mark, in their canonical order, and 0 for all others."""
    decompose = normalizers.NFD().normalize_str
    whole = np.flatnonzero(set_of(decompose(_every_text())))
    # A combining mark lets the last of the marks and the first change places around it.
    rows = between("\u0345", whole, "\u0334|")
    moved = (code_points(decompose(text_of(rows))).reshape(rows.shape) != rows).any(axis=1)
    marks = decompose(text_of(whole[moved]))
    ranks = np.zeros(CODE_POINTS)
    ranks[code_points(marks)] = np.cumsum(
        [1, *(decompose(b + a)[0] == a for a, b in pairwise(marks))]
    )
    return ranks


def between(before: str, characters: Array, after: str) -> Array:
    """Return a row of code points for each of some characters, with the same texts around it."""
    rows = np.tile(code_points(f"{before} {after}"), (len(characters), 1))
    rows[:, len(before)] = characters
    return rows


@cache
def _every_text() -> str:
    return text_of(EVERY)


def _pieces(splitter: pre_tokenizers.PreTokenizer) -> list[str]:
    return [piece for piece, _ in splitter.pre_tokenize_str(_every_text())]
