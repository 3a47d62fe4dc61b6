"""The C tokenizer, beside `tokenizers`."""

import json
import random
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

import lmcast
from lmcast.native.text import NotExact
from lmcast.native.text.characters import EVERY
from lmcast.native.text.check import NativeTokenizer, check_tables, random_texts
from lmcast.native.text.tables import text_of
from lmcast.native.text.tokenizer import tokenizer_tables
from lmcast.sources.gguf.file import read_file
from lmcast.sources.gguf.vocabulary import read_vocabulary
from lmcast.text.tokenizer import Tokenizer
from tests.checkpoints import byte_tokenizer, editing_json
from tests.native.calls import BAD_ARGUMENT, BAD_TEXT, FULL, UNSUPPORTED, Native, counted

VOCABULARIES = Path(__file__).parents[3] / "shared/data/gguf-vocab"
REAL = {
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM3": "HuggingFaceTB/SmolLM3-3B",
    "Granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "XLM-RoBERTa": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}
_LETTERS = "abAB 1\n.é▁"
_PAIRS = [(a, b) for a in _LETTERS for b in _LETTERS]
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(0xE0)]  # the longer characters lack theirs
_TOKENS = ["<unk>", *_LETTERS, *map("".join, _PAIRS), "aab", "▁ab", "##a", "##ab", *_BYTE_TOKENS]
_IDS = {token: id for id, token in enumerate(_TOKENS)}


def real(name):
    return Tokenizer(Path(hf_hub_download(REAL[name], "tokenizer.json")).read_text(), {}, None)


def small(model=None, added=(), **steps):
    """Return a tokenizer whose every two letters merge, so that each cut shows in its ids."""
    merges = [*_PAIRS, ("a", "ab")]
    inner = tokenizers.Tokenizer(model or models.BPE(_IDS, merges, byte_fallback=True))
    for name, step in steps.items():
        setattr(inner, name, step)
    inner.add_tokens(list(added))
    return Tokenizer(inner.to_str(), {}, None)


def assert_exact(tokenizer, count=300):
    native, chance = NativeTokenizer(tokenizer_tables(tokenizer)), random.Random(0)
    plain = tokenizers.Tokenizer.from_str(tokenizer.canonical())
    plain.encode_special_tokens = True
    close = ("".join(chance.choices([*_LETTERS, "<x>", "ẚ"], k=n % 12)) for n in range(count))
    for text in (*random_texts(tokenizer, count, seed=1), *close):
        assert native.encode(text) == tokenizer.encode(text, False), ascii(text)
        assert native.encode(text, False) == plain.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("name", REAL)
def test_a_real_tokenizer_is_exact_on_random_unicode(name):
    assert_exact(real(name), 1000)


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_a_real_tokenizer_is_exact_on_every_character(name):
    native = NativeTokenizer(tokenizer_tables(tokenizer := real(name)))
    for start in range(0, len(EVERY), 50_000):
        text = " a".join(text_of(EVERY[start : start + 50_000]))
        assert native.encode(text) == tokenizer.encode(text, False), start


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "phi-3"])
def test_the_public_vectors_give_their_ids(name):
    file = read_file(path := VOCABULARIES / f"ggml-vocab-{name}.gguf")
    native = NativeTokenizer(tokenizer_tables(read_vocabulary(file)))
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, ids in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        assert native.encode(text) == list(map(int, ids.split()))


@pytest.mark.parametrize(
    "normalizer",
    [
        normalizers.NFC(),
        normalizers.NFKC(),
        normalizers.Sequence([normalizers.NFD(), normalizers.Lowercase(), normalizers.Strip()]),
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        normalizers.Replace(Regex(r" {2,}|a+?b"), "A"),
    ],
    ids=str,
)
def test_each_normaliser_is_exact(normalizer):
    assert_exact(small(normalizer=normalizer, added=[AddedToken("A B"), AddedToken("é.")]))


@pytest.mark.parametrize(
    "splitter",
    [
        *(
            pre_tokenizers.Split(Regex(r"a|1+"), behaviour, inverts)
            for behaviour in ("removed", "contiguous", "merged_with_previous", "merged_with_next")
            for inverts in (False, True)
        ),
        pre_tokenizers.Split(Regex(r"a++b?+|(?:b|bA)\.?|\s+$|[^a-b\s]{2,3}?(?=a)"), "isolated"),
        pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
        pre_tokenizers.Sequence([pre_tokenizers.Digits(), pre_tokenizers.Metaspace()]),
        pre_tokenizers.Whitespace(),
    ],
    ids=str,
)
def test_each_pre_tokenizer_is_exact(splitter):
    assert_exact(small(pre_tokenizer=splitter, added=[AddedToken("<x>", special=True)]))


@pytest.mark.parametrize("flag", ["single_word", "lstrip", "rstrip"])
def test_added_tokens_keep_their_rules(flag):
    assert_exact(small(added=[AddedToken(text, **{flag: True}) for text in ("<x>", "ab", "abA")]))


@pytest.mark.parametrize(
    "model",
    [
        models.BPE(_IDS, _PAIRS, unk_token="<unk>", ignore_merges=True),
        models.BPE(_IDS, _PAIRS, unk_token="<unk>", fuse_unk=True, byte_fallback=True),
        models.WordPiece(_IDS, unk_token="<unk>", max_input_chars_per_word=6),
        models.Unigram([(token, -(id * 7 % 5) - 1.0) for token, id in _IDS.items()], 0, True),
    ],
    ids=lambda model: type(model).__name__,
)
def test_each_model_is_exact(model):
    assert_exact(small(model))


@pytest.mark.parametrize("pattern", [r"(?<=a)b", r"(a)\1", r"a*", r"\ba", r"a(?=bb)", r".*a.{12}"])
def test_a_pattern_that_no_automaton_matches_is_refused(pattern):
    with pytest.raises(NotExact, match="its pattern"):
        tokenizer_tables(small(pre_tokenizer=pre_tokenizers.Split(Regex(pattern), "isolated")))


def test_the_check_finds_tables_that_differ():
    with pytest.raises(NotExact, match="other tokens"):
        check_tables(tokenizer_tables(small()), small(normalizer=normalizers.NFC()))


def test_a_bundle_tokenizes_and_feeds_text(compiled, model):
    native, text = Native(compiled()), "Été <s> 😀\0!"
    assert native.tokenize(text) == byte_tokenizer().encode(text).ids
    assert 256 not in native.tokenize(text, special=False) and native.tokenize("") == []
    for bad in (b"\xff", b"a\xc3", b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80"):
        assert native.tokenize(bad) == native.call("feed_text", *counted(bad), 1) == BAD_TEXT
    assert native.call("tokenize", None, 1, 0, None, 0) == BAD_ARGUMENT
    assert native.call("feed_text", *counted("a" * 700), 0) == FULL and not native.info.length
    assert native.call("feed_text", *counted(text), 1) == 0
    assert (native.step() == model.logits(text)[-1]).all()


def test_a_tokenizer_without_tables_says_why_and_still_works_from_python(checkpoint, tmp_path):
    with editing_json(checkpoint / "tokenizer.json") as definition:
        steps = [json.loads(pre_tokenizers.UnicodeScripts().__getstate__())]
        steps.append(definition["pre_tokenizer"])
        definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    native = Native(bundle := lmcast.compile(checkpoint, tmp_path / "out", quant="int4"))
    assert native.tokenize("a") == native.chat("a")[0] == UNSUPPORTED
    assert "UnicodeScripts" in native.error(UNSUPPORTED)
    assert lmcast.load(bundle).generate("Hi", max_tokens=2).tokens
    with pytest.raises(lmcast.UsageError, match=r"--executable.*UnicodeScripts"):
        lmcast.compile(checkpoint, tmp_path / "other", executable=True)
