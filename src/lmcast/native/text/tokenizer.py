"""Compiles a tokenizer into the tables that `c/tokenizer.c` walks."""

import json
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from lmcast.native.text import NotExact, characters
from lmcast.native.text.automaton import searching
from lmcast.native.text.normalisers import (
    Json,
    normaliser_of,
    normaliser_steps,
    pattern_of,
    prepending,
    replacing,
    to_bytes,
)
from lmcast.native.text.patterns import Characters, Choice, Pattern, Repeat, literal, parse
from lmcast.native.text.tables import NONE, Classes, Option, Step, StepKind, Trie, laid_out
from lmcast.text.tokenizer import Tokenizer

# The pattern that the ByteLevel pre-tokenizer has built in, which is GPT-2's.
_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_BEHAVIOURS = {
    "Isolated": (),
    "Removed": (Option.REMOVES,),
    "Contiguous": (Option.JOINS_ALIKE,),
    "MergedWithPrevious": (Option.JOINS_PREVIOUS,),
    "MergedWithNext": (Option.JOINS_NEXT,),
}

# The properties of an added token, as the bits below its id.
_ADDED_FLAGS = "special", "single_word", "lstrip", "rstrip"

_UNKNOWN_PENALTY = 10  # how far Unigram scores an unknown character below its rarest token
_MOST_STEPS = 200  # each is a level of recursion in C


def tokenizer_tables(tokenizer: Tokenizer, placeholders: Collection[int] = ()) -> bytes:
    """Return a tokenizer's tables, or raise NotExact. The `placeholders` count as special."""
    definition = json.loads(tokenizer.canonical())
    added = [
        token | {"special": True} if token["id"] in placeholders else token
        for token in definition["added_tokens"]
    ]
    normalise = normaliser_of(definition["normalizer"]).normalize_str
    steps = [
        *_added({token["content"]: token for token in added if not token["normalized"]}),
        *normaliser_steps(definition["normalizer"]),
        *_added({normalise(token["content"]): token for token in added if token["normalized"]}),
        *_splitting(definition["pre_tokenizer"]),
        _model(definition["model"]),
    ]
    if len(steps) > _MOST_STEPS:
        raise NotExact(f"it has more than {_MOST_STEPS} steps")
    return laid_out(steps)


def _added(tokens: dict[str, Json]) -> Iterator[Step]:
    """Yield the step that finds some added tokens by their texts, if there are any."""
    if not tokens:
        return
    values = {
        text: token["id"] << len(_ADDED_FLAGS)
        | sum(token[flag] << bit for bit, flag in enumerate(_ADDED_FLAGS))
        for text, token in tokens.items()
    }
    classes = np.zeros(1, np.uint8)
    if any(token[flag] for token in tokens.values() for flag in _ADDED_FLAGS[1:]):
        classes = characters.spaces() + 2 * characters.word_characters()
    yield Step(StepKind.ADDED, classes=Classes.of(classes), words=Trie.of_texts(values))


def _splitting(given: Json | None) -> Iterator[Step]:
    """Yield the steps of a pre-tokenizer."""
    match given:
        case None:
            pass
        case {"type": "Sequence", "pretokenizers": inner}:
            yield from (step for each in inner for step in _splitting(each))
        case {"type": "Split", "pattern": pattern, "behavior": behaviour, "invert": inverts}:
            yield _split(pattern_of(pattern), behaviour, inverts)
        case {"type": "ByteLevel", "add_prefix_space": adds_space, "use_regex": splits}:
            yield from [prepending(" ", Option.ONCE)] if adds_space else []
            yield from [_split(parse(_WORDS))] if splits else []
            yield to_bytes()
        case {"type": "Metaspace", "replacement": space, "prepend_scheme": scheme, "split": splits}:
            yield replacing(literal(" "), space)
            if scheme != "never":
                yield prepending(space, Option.ONCE, *[Option.AT_START] * (scheme == "first"))
            yield from [_split(literal(space), "MergedWithNext")] if splits else []
        case {"type": "Digits", "individual_digits": is_single}:
            yield _split(Characters(characters.digits()), "Isolated" if is_single else "Contiguous")
        case {"type": "Punctuation", "behavior": behaviour}:
            yield _split(Characters(characters.punctuation()), behaviour)
        case {"type": "CharDelimiterSplit", "delimiter": delimiter}:
            yield _split(literal(delimiter), "Removed")
        case {"type": "WhitespaceSplit"}:
            yield _split(Characters(characters.spaces()), "Removed")
        case {"type": "BertPreTokenizer"}:
            yield _split(Characters(characters.spaces()), "Removed")
            yield _split(Characters(characters.punctuation()))
        case {"type": "Whitespace"}:
            words = characters.word_characters()
            runs = (Repeat(Characters(each), 1) for each in (words, ~(words | characters.spaces())))
            yield _split(Choice(tuple(runs)), "Removed", inverts=True)
        case _:
            raise NotExact(f"it has the pre-tokenizer {given['type']}")


def _split(pattern: Pattern, behaviour: str = "Isolated", inverts: bool = False) -> Step:
    options = frozenset([*_BEHAVIOURS[behaviour], *[Option.INVERTS] * inverts])
    return replace(searching(StepKind.SPLIT, pattern), options=options)


def _model(model: Json) -> Step:
    match model:
        case {"type": "BPE"}:
            return _bpe(model)
        case {"type": "Unigram", "vocab": scored, "unk_id": int(unknown)}:
            ids = {token: id for id, (token, _) in enumerate(scored)}
            scores = [score for _, score in scored]
            numbers = np.array([*scores, min(scores) - _UNKNOWN_PENALTY], "<f8").view("<u4")
            step = Step(
                StepKind.UNIGRAM, unknown=unknown, words=Trie.of_texts(ids), numbers=numbers
            )
            return _with_byte_tokens(step, ids) if model["byte_fallback"] else step
        case {"type": "WordPiece", "vocab": ids, "unk_token": unknown} if unknown in ids:
            return Step(
                StepKind.WORDPIECE,
                unknown=ids[unknown],
                limit=min(model["max_input_chars_per_word"], NONE),
                words=Trie.of_texts(ids),
                strings=[[*map(ord, model["continuing_subword_prefix"])]],
            )
    raise NotExact(f"its model, {model['type']}, is of another kind or has no unknown token")


def _bpe(model: Json) -> Step:
    for name in filter(model.get, ("dropout", "continuing_subword_prefix", "end_of_word_suffix")):
        raise NotExact(f"its BPE has a {name}")
    ids, merges, is_whole = model["vocab"], model["merges"], model["ignore_merges"]
    options = [Option.TAKES_WHOLE_WORDS] * is_whole + [Option.JOINS_ALIKE] * model["fuse_unk"]
    step = Step(
        StepKind.BPE,
        frozenset(options),
        unknown=ids.get(model["unk_token"], NONE),
        words=Trie.of_texts({text: id for text, id in ids.items() if is_whole or len(text) == 1}),
        pairs=Trie.of_pairs({(ids[a], ids[b]): rank for rank, (a, b) in enumerate(merges)}),
        numbers=np.array([ids[a + b] for a, b in merges]),
    )
    return _with_byte_tokens(step, ids) if model["byte_fallback"] else step


def _with_byte_tokens(step: Step, ids: dict[str, int]) -> Step:
    tokens = [ids.get(f"<0x{byte:02X}>", NONE) for byte in range(256)]
    return replace(step, options=step.options | {Option.HAS_BYTE_TOKENS}, strings=[tokens])
