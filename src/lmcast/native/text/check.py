"""Checks a tokenizer's tables against `tokenizers`, by running the C code on them."""

import ctypes
import random
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from lmcast.native.library import runtime_unit
from lmcast.native.text import NotExact
from lmcast.native.toolchain import find_toolchain
from lmcast.progress import Workers
from lmcast.text.tokenizer import Tokenizer

# The files of the C runtime that tokenizing needs.
TOKENIZER_UNITS = "tokenizer", "normalisers", "subwords", "text"

_TEXTS = 300

# The places where tokenizers differ: spaces, digits, contractions, case, marks and clusters.
_SNIPPETS = (
    *(" ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", " \n ", "\xa0", "\u3000", "\0", "▁"),
    *("1", "12", "1234567", "3.14", "'s", "'LL", "'\u017f", "...", "!?", "/", "_", "-", "<", "|>"),
    *("the", "Hello", "WORLD", "camelCase", "İß", "ΣΑΣ", "é", "e\u0301", "\u0323\u0302", "ﬁ", "½"),
    *("日本語", "한글", "\u1112\u1161\u11ab", "नमस्ते", "👩\u200d👧", "™\ufe0f", "🇫🇷", "\ufffd"),
)
_RANGES = (0, 0x80), (0x80, 0x800), (0x800, 0x3400), (0xF900, 0x20000), (0x20000, 0x110000)


class NativeTokenizer:
    """The C tokenizer on some tables, in this process."""

    def __init__(self, tables: bytes) -> None:
        self._tables = np.frombuffer(tables, np.uint8).copy()  # a copy is aligned

    def encode(self, text: str, special: bool = True) -> list[int]:
        raw, room = text.encode(), -1
        count = len(raw) + 8
        while count > room:
            tokens = np.empty(room := count, np.int32)
            count = _library().tokenize(
                self._tables.ctypes, raw, len(raw), int(special), tokens.ctypes, room
            )
        if count < 0:
            raise MemoryError("the tokenizer has run out of memory")
        return list(tokens[:count].tolist())


def random_texts(tokenizer: Tokenizer, count: int, seed: int = 0) -> Iterator[str]:
    """Yield texts that mix any characters with awkward ones and with the tokenizer's own tokens."""
    chance, added = random.Random(seed), sorted(tokenizer.added_tokens) or [""]
    makers: tuple[Callable[[], str], ...] = (
        lambda: chance.choice(_SNIPPETS),
        lambda: chr(chance.randrange(*chance.choice(_RANGES))),
        lambda: tokenizer.bytes_of(chance.randrange(tokenizer.size)).decode(errors="ignore"),
        lambda: chance.choice(added),
    )
    for _ in range(count):
        yield "".join(
            make() for make in chance.choices(makers, (8, 6, 5, 1), k=chance.randrange(24))
        )


def check_tables(tables: bytes, tokenizer: Tokenizer) -> None:
    """Raise NotExact unless the tables give the tokenizer's ids for many texts."""
    native = NativeTokenizer(tables)
    for text in sorted(random_texts(tokenizer, _TEXTS), key=len):
        try:
            (expected,) = tokenizer.encode_many([text])
        except Exception as cause:  # the library raises nothing narrower
            raise NotExact(f"it fails on {text!a:.80}: {cause}") from cause
        if native.encode(text) != expected:
            raise NotExact(f"its tables give other tokens for {text!a:.80}")


@cache
def _library() -> ctypes.CDLL:
    units = [runtime_unit(name, is_hidden=False) for name in TOKENIZER_UNITS]
    return find_toolchain().load(units, Workers(1, show=False))
