"""Converts text to token ids and back, as a checkpoint's `tokenizer.json` defines it."""

import json
import os
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, groupby, pairwise, takewhile
from os.path import commonprefix

import tokenizers

from lmcast.errors import UsageError
from lmcast.text.template import ChatTemplate

# A random string that escapes a special token that a user typed. It is inserted into the token's
# text, so that the tokenizer does not match it, and is removed before the text is split into
# tokens. It consists of digits, which a template's filters leave unchanged.
_ESCAPE = str(int.from_bytes(os.urandom(12)) | 1 << 96)

# A long text is worked through in slices of this many characters, between which other threads run.
_SLICE = 1 << 15
_TOKENS_PER_CUT = 128  # the most that cutting a text in two is taken to add
_MARGIN = 1024  # how many characters away from a cut the tokens are taken not to depend on it
_PROBE = 2**32 - 1  # an id that no vocabulary has


@dataclass(frozen=True)
class Frame:
    """The tokens that a tokenizer puts around a text, or around and between the two of a pair."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_type_at: int | None  # how far into `between` the token type 1 begins, if it does

    def __len__(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


class Tokenizer:
    """A model's tokenizer, with its chat template.

    `definition` is the text of `tokenizer.json`, and `special_tokens` maps roles such as
    `bos_token` to their text.
    """

    def __init__(
        self, definition: str, special_tokens: Mapping[str, str], template: ChatTemplate | None
    ) -> None:
        self.definition, self.special_tokens, self.template = definition, special_tokens, template
        self._inner = tokenizers.Tokenizer.from_str(definition)
        # Files saved during training often still ask for truncation and padding.
        self._inner.no_truncation()
        self._inner.no_padding()
        self._bytes: dict[int, bytes] = {}  # of the tokens that `bytes_of` has been asked for

    def canonical(self) -> str:
        """Return the definition as the library writes it today, with every default filled in."""
        return str(self._inner.to_str())

    def compacted(self) -> str:
        """Return the definition with each merge as one string if possible, which loads faster."""
        definition = json.loads(self.definition)
        pairs = definition["model"].get("merges") or []
        if pairs and all(isinstance(pair, list) and " " not in "".join(pair) for pair in pairs):
            definition["model"]["merges"] = [" ".join(pair) for pair in pairs]
        return json.dumps(definition, ensure_ascii=False, separators=(",", ":"))

    def encode(self, text: str, add_special: bool = True) -> list[int]:
        """Return a text's token ids.

        With `add_special`, a tokenizer that adds BOS gives exactly one, even if the text starts
        with it too.
        """
        try:
            text.encode()
        except UnicodeEncodeError as cause:
            raise UsageError(
                f"the prompt is not valid Unicode at character {cause.start}"
            ) from cause
        inner = self._unescaping if _ESCAPE in text else self._inner
        encoding = _encoded(inner, text, add_special)
        ids: list[int] = encoding.ids
        is_doubled = len(ids) > 1 and ids[0] == ids[1] and encoding.sequence_ids[0] is None
        return ids[1:] if is_doubled else ids

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        """Return the token ids of each of some texts, without any that `encode` adds."""
        return [found.ids for found in self._inner.encode_batch_fast(texts, False, False)]

    def frame(self, is_pair: bool) -> Frame:
        """Return the tokens that the post-processor adds to one text, or to a pair."""
        texts = [self._inner.encode("", add_special_tokens=False) for _ in range(1 + is_pair)]
        for index, text in enumerate(texts):
            text.pad(1, pad_id=_PROBE, pad_type_id=index)
        whole = self._inner.post_process(texts[0], texts[1] if is_pair else None)
        ids, places = whole.ids, [at for at, id in enumerate(whole.ids) if id == _PROBE]
        start, stop = places[0], places[-1]
        second = whole.type_ids.index(1) - start - 1 if is_pair and 1 in whole.type_ids else None
        return Frame(ids[:start], ids[start + 1 : stop], ids[stop + 1 :], second)

    def lowercasing(self) -> "Tokenizer":
        """Return the same tokenizer, but with a text's case lowered before all else."""
        definition = json.loads(self.definition)
        steps = [step for step in ({"type": "Lowercase"}, definition.get("normalizer")) if step]
        definition["normalizer"] = {"type": "Sequence", "normalizers": steps}
        return Tokenizer(json.dumps(definition), self.special_tokens, self.template)

    def encode_stream(self, blocks: Iterable[str]) -> Iterator[list[int]]:
        """Yield the token ids of a text that comes in blocks, without any that `encode` adds.

        Each block is tokenized with the end of the one before, and its last tokens wait for the
        next. So the ids are those of the whole text, unless a token depends on a distant character.
        """
        text, done = "", 0  # the tokens that begin before `done` have been yielded
        for block in chain(blocks, [None]):
            encoding = _encoded(self._inner, text := text + (block or ""), False)
            starts = [start for start, _ in encoding.offsets]
            safe = len(text) + 1 if block is None else max(done, len(text) - _MARGIN)
            yield encoding.ids[bisect_left(starts, done) : bisect_left(starts, safe)]
            # The part that is kept begins where a token does.
            kept = max((start for start in starts if start <= safe - _MARGIN), default=0)
            text, done = text[kept:], safe - kept

    @cached_property
    def opening_tokens(self) -> list[int]:
        """The tokens, such as BOS, that `encode` puts before a text."""
        encoding = self._inner.encode("a")
        pairs = zip(encoding.ids, encoding.sequence_ids, strict=True)
        return [id for id, _ in takewhile(lambda pair: pair[1] is None, pairs)]

    def escape(self, text: str, tokens: frozenset[str] | None = None, closed: bool = False) -> str:
        """Escape the given tokens in a text, so that `encode` treats them as ordinary text.

        By default, `tokens` are the special tokens. With `closed`, the end is escaped too, so that
        no token can form with the text that follows.
        """
        cuts = [at + 1 for at in self.find(text, tokens)]
        parts = (text[start:end] for start, end in pairwise([0, *cuts, len(text)]))
        return _ESCAPE.join(parts) + _ESCAPE * closed

    def find(self, text: str, tokens: frozenset[str] | None = None) -> Iterator[int]:
        """Yield each position at which a text spells one of the tokens that `escape` would take."""
        pattern, longest = _token_starts(self._special if tokens is None else tokens)
        for start in range(0, len(text), _SLICE):
            found = (
                match.start() for match in pattern.finditer(text, start, start + _SLICE + longest)
            )
            yield from (at for at in found if at < start + _SLICE)

    def exceeds(self, text: str, count: int) -> bool:
        """Return whether a text surely has more than `count` tokens, at a cost that `count` bounds.

        It is tokenized slice by slice. A short text is not looked at, and gives False.
        """
        inner, total = self._unescaping if _ESCAPE in text else self._inner, 0
        for start in range(0, len(text) if len(text) > max(_SLICE, count) else 0, _SLICE):
            part = text[start : start + _SLICE].encode(errors="replace").decode()
            total += len(_encoded(inner, part, False)) - _TOKENS_PER_CUT
            if total > count:
                return True
        return False

    def decode(self, ids: Sequence[int], shown: frozenset[int] = frozenset()) -> str:
        """Return the text of some token ids.

        Special tokens give no text unless they are in `shown`. Nor do ids past the tokenizer's
        last, which a padded vocabulary has.
        """
        if shown:
            ids = [id for id in ids if id in shown or id not in self.special_ids]
        text: str = self._inner.decode(ids, skip_special_tokens=not shown)
        return text

    def bytes_of(self, id: int) -> bytes:
        """Return a token's bytes in the middle of a text, which may be part of a character."""
        if (known := self._bytes.get(id)) is None:
            known = self._bytes[id] = self._decoded_bytes(id)
        return known

    def _decoded_bytes(self, id: int) -> bytes:
        token, decoder = self.token(id) or "", self._inner.decoder
        if self._is_byte_level:
            is_bytes = all(symbol in BYTE_SYMBOLS for symbol in token)
            return bytes(map(BYTE_SYMBOLS.__getitem__, token)) if is_bytes else token.encode()
        if self._has_byte_tokens and (byte := re.fullmatch("<0x([0-9A-Fa-f]{2})>", token)):
            return bytes.fromhex(byte[1])
        if decoder is None:
            return token.replace("▁", " ").encode()
        # A decoder may take the space off the first token, so another goes before this one.
        text: str = decoder.decode(["a", token])
        return text.removeprefix("a").encode()

    def shares_tokens_with(self, other: "Tokenizer") -> bool:
        """Return whether two tokenizers give each id that both have the same token.

        Added tokens are ignored: models of one family often differ in them, which does no harm.
        """
        added = {*self.added_tokens.values(), *other.added_tokens.values()}
        ids = range(min(self.size, other.size))
        return all(self.token(id) == other.token(id) for id in ids if id not in added)

    def token(self, id: int) -> str | None:
        """Return the vocabulary's entry for an id, or None if there is none."""
        found: str | None = self._inner.id_to_token(id) if 0 <= id < 2**32 else None
        return found

    def token_id(self, token: str) -> int | None:
        found: int | None = self._inner.token_to_id(token)
        return found

    @cached_property
    def size(self) -> int:
        return int(self._inner.get_vocab_size())

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        return {token.content: id for id, token in self._inner.get_added_tokens_decoder().items()}

    @cached_property
    def special_ids(self) -> frozenset[int]:
        """The tokens that give no text, unless `decode` is told to show them."""
        return frozenset(self.added_tokens[text] for text in self._special)

    @cached_property
    def _special(self) -> frozenset[str]:
        added = self._inner.get_added_tokens_decoder().values()
        return frozenset(token.content for token in added if token.special)

    @cached_property
    def _is_byte_level(self) -> bool:
        return "ByteLevel" in repr(self._inner.decoder)

    @cached_property
    def _has_byte_tokens(self) -> bool:
        return self._inner.decoder is None or "ByteFallback" in repr(self._inner.decoder)

    @cached_property
    def _unescaping(self) -> tokenizers.Tokenizer:
        """A copy of the tokenizer that matches added tokens first, and then removes escapes."""
        definition = json.loads(self.definition)
        unescape = {"type": "Replace", "pattern": {"String": _ESCAPE}, "content": ""}
        steps = [step for step in (unescape, definition.get("normalizer")) if step]
        definition["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in definition["added_tokens"]:
            token["normalized"] = False
        definition["truncation"] = definition["padding"] = None
        return tokenizers.Tokenizer.from_str(json.dumps(definition))


def typed_length(text: str) -> int:
    """Return the length that an escaped text had before."""
    return len(text) - text.count(_ESCAPE) * len(_ESCAPE)


def unescaped(text: str) -> str:
    return text.replace(_ESCAPE, "")


def _encoded(inner: tokenizers.Tokenizer, text: str, add_special: bool) -> tokenizers.Encoding:
    """Tokenize a text. For a long one, the method for batches lets other threads run meanwhile."""
    if len(text) < _SLICE:
        return inner.encode(text, add_special_tokens=add_special)
    return inner.encode_batch([text], add_special_tokens=add_special)[0]


@cache
def _token_starts(tokens: frozenset[str]) -> tuple[re.Pattern[str], int]:
    """Return a pattern for the first character of each token, and the longest token's length."""

    def either(texts: list[str]) -> str:  # as a trie, since a thousand tokens may begin alike
        if not all(texts):
            return ""
        shared = commonprefix(texts)  # noqa: RUF071
        if shared:
            return re.escape(shared) + either([text.removeprefix(shared) for text in texts])
        return f"(?:{'|'.join(either(list(g)) for _, g in groupby(texts, lambda text: text[0]))})"

    long = sorted(token for token in tokens if len(token) > 1)
    starts = (
        f"{re.escape(first)}(?={either([token[1:] for token in group])})"
        for first, group in groupby(long, lambda token: token[0])
    )
    return re.compile("|".join(starts) or "(?!)"), max(map(len, long), default=0)


def _byte_symbols() -> Iterable[tuple[str, int]]:
    """Yield each byte with the character that stands for it in a byte-level vocabulary.

    A printable byte stands for itself, and the others get the characters from U+0100 up.
    """
    others = iter(range(256, 512))
    for byte in range(256):
        is_printable = chr(byte).isprintable() and byte != ord(" ")
        yield chr(byte if is_printable else next(others)), byte


BYTE_SYMBOLS = dict(_byte_symbols())
