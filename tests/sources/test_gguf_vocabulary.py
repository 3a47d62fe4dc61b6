"""A GGUF's vocabulary and template give the ids of the tokenizer that they came from."""

from dataclasses import replace
from pathlib import Path

import pytest
from tokenizers import Tokenizer

import lmcast
from lmcast import SourceError
from lmcast.families.opening import open_source
from lmcast.sources.gguf.file import read_file
from lmcast.sources.gguf.splitters import SPLITTERS
from lmcast.sources.gguf.vocabulary import read_vocabulary
from tests.checkpoints import byte_tokenizer
from tests.converted import (
    MERGES,
    piece_keys,
    piece_tokenizer,
    write_blocky,
    write_gguf,
    write_header,
)

TEXTS = ["abc ab", " abc", "<turn>abc<turn> ab\n<turn>", "é  c"]
LISTED = [" ".join(pair) for pair in MERGES]
HELLO = [{"role": "user", "content": "ab"}]
TURNS = "{% for m in messages %}<turn>{{ m.content }}{% endfor %}"

VOCABULARIES = Path(__file__).parents[3] / "shared/data/gguf-vocab"


@pytest.fixture
def read(tmp_path):
    """A function that gives the tokenizer of a file with some keys."""

    def read(keys, architecture="llama", tensors=()):
        path = write_header(tmp_path / "m.gguf", architecture, (), keys, tensors)
        return open_source(path).tokenizer

    return read


def assert_tokenizes_like(found, original):
    for text in TEXTS:
        ids = original.encode(text).ids
        assert found.encode(text, add_special=False) == ids
        assert found.decode(ids) == original.decode(ids)


@pytest.mark.parametrize(
    ("name", "after_mark"), [("llama", ["▁", "<0x0A>", "ab"]), ("Phi-3 mini", ["▁ab"])]
)
def test_sentencepiece_merges_by_score_and_spaces_as_its_source_does(tmp_path, name, after_mark):
    pieces = {"ab": -1.0, "bc": -2.0, "▁ab": -3.0, "▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0}
    tokens = ["<unk>", "<s>", "</s>", "<|user|>", *(f"<0x{n:02X}>" for n in range(256)), *pieces]
    keys = {
        "model": "llama",
        "tokens": tokens,
        "scores": [pieces.get(token, 0.0) for token in tokens],
        "token_type": [2, 3, 3, 3] + [6] * 256 + [1] * len(pieces),
    }
    metadata = {"general.name": name} | {f"tokenizer.ggml.{k}": v for k, v in keys.items()}
    tokenizer = read_vocabulary(read_file(write_gguf(tmp_path / "v.gguf", "llama", metadata, {})))

    def cut(text):
        return [tokens[id] for id in tokenizer.encode(text)]

    assert cut("abc bcé") == ["<s>", "▁ab", "c", "▁", "bc", "<0xC3>", "<0xA9>"]
    assert cut("<|user|>ab") == ["<s>", "<|user|>", "▁ab"]
    assert cut("<|user|>\nab") == ["<s>", "<|user|>", *after_mark]
    assert tokenizer.decode(tokenizer.encode(" abc\n日本")) == " abc\n日本"


@pytest.mark.parametrize(
    ("scheme", "keys"),
    [
        ("legacy", {}),
        ("never", {"add_space_prefix": False}),
        ("never", {"add_space_prefix": False, "metaspace.prepend_scheme": "first"}),
        *((name, {"metaspace.prepend_scheme": name}) for name in ("never", "first", "always")),
    ],
)
def test_a_space_is_prepended_only_where_the_scheme_says(read, scheme, keys):
    original = piece_tokenizer(scheme)
    assert_tokenizes_like(read(piece_keys(original, **keys)), original)


def test_mistrals_vocabulary_has_no_space_after_its_marks_even_if_no_key_says_so(read):
    original = piece_tokenizer("first", ("[INST]", "[/INST]", "<turn>"))
    assert_tokenizes_like(read(piece_keys(original)), original)


@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_gemmas_merges_count_whatever_the_tokenizer_is_called(read, model):
    original = piece_tokenizer()
    scores = list(map(float, range(original.get_vocab_size())))
    keys = piece_keys(original, model=model, scores=scores, merges=LISTED)
    assert_tokenizes_like(read(keys, "gemma3"), original)


@pytest.mark.parametrize("score", [lambda id: -1000.0, float, lambda id: -id])
def test_scores_may_be_integers_and_mere_placeholders_give_way_to_the_ids(read, score):
    original = piece_tokenizer("legacy")
    scores = list(map(score, range(original.get_vocab_size())))
    assert_tokenizes_like(read(piece_keys(original, scores=scores)), original)


def test_ollamas_gemma_3_has_no_leading_space_and_keeps_its_tags_whole(read):
    original = piece_tokenizer(special=("<turn>", "<table>"), added=["<image_soft_token>"])
    keys = piece_keys(original)
    keys["tokenizer.ggml.token_type"][4], keys["tokenizer.ggml.scores"][4] = 1, 0.0
    rows = original.get_vocab_size() - 1
    found = read(keys, "gemma3", {"token_embd.weight": (rows, 32)})
    assert_tokenizes_like(found, original)
    assert found.encode("<table>") == [1, 4]
    assert found.size == rows


def test_a_raw_prompt_gets_the_tokens_that_the_file_asks_for(read):
    original = piece_tokenizer()
    for bos, eos in ((False, False), (True, False), (False, True), (True, True)):
        keys = piece_keys(original, add_space_prefix=False, add_bos_token=bos, add_eos_token=eos)
        assert read(keys).encode("ab") == [1] * bos + original.encode("ab").ids + [2] * eos


def test_normalizers_that_the_file_names_are_applied(read):
    keys = {f"tokenizer.ggml.normalizer.{name}": True for name in ("nfc", "lowercase")}
    assert read(keys).encode("NE\u0301") == byte_tokenizer().encode("n\u00e9").ids


@pytest.mark.parametrize(
    "template",
    [
        TURNS,
        "  " + TURNS + "\n",
        "{{ bos_token }}" + TURNS,
        "<s>" + TURNS,
        "{% macro start() %}{{ bos_token }}{% endmacro %}{{ start() }}" + TURNS,
        "{% if tools %}{{ bos_token }}{% endif %}" + TURNS,
    ],
)
def test_a_chat_begins_with_exactly_one_bos(read, template):
    found = read(piece_keys(piece_tokenizer()) | {"tokenizer.chat_template": template})
    for tools in (None, [{}]):
        assert found.template.render(HELLO, variables={"tools": tools}) == "<s><turn>ab"


def test_a_chat_has_no_bos_if_the_file_asks_for_none(read):
    keys = piece_keys(piece_tokenizer(), add_bos_token=False) | {"tokenizer.chat_template": TURNS}
    assert read(keys).template.render(HELLO) == "<turn>ab"


def test_a_bundle_keeps_the_bos_of_its_chats(tmp_path):
    original = piece_tokenizer()
    keys = piece_keys(original, add_space_prefix=False) | {"tokenizer.chat_template": TURNS}
    path = write_blocky(tmp_path / "m.gguf", ["F32"], **keys)
    with lmcast.load(lmcast.compile(path, tmp_path / "bundle", batch=1)) as model:
        assert model.tokenize(HELLO) == original.encode("<s><turn>ab").ids


def test_the_template_for_tools_is_used_with_tools(read):
    keys = {"tokenizer.chat_template": TURNS, "tokenizer.chat_template.tool_use": f"!{TURNS}"}
    template = read(keys).template
    assert template.render(HELLO) == "<turn>ab"
    assert template.render(HELLO, variables={"tools": [{}]}) == "!<turn>ab"


def test_the_name_of_a_template_is_never_the_prompt(read):
    assert read({"tokenizer.chat_template": "mistral-v7-tekken"}).template is None
    chatml = read({"tokenizer.chat_template": "chatml"}).template
    assert chatml.render(HELLO) == "<|im_start|>user\nab<|im_end|>\n<|im_start|>assistant\n"


def test_ollamas_gemma_3_gets_the_template_that_it_keeps_elsewhere(read):
    keys = piece_keys(piece_tokenizer(), add_padding_token=False)
    roles = ("system", "user", "assistant", "user")
    chat = [{"role": role, "content": f"{role[0]} "} for role in roles]
    assert read(keys, "gemma3").template.render(chat) == (
        "<s><start_of_turn>user\ns \n\nu<end_of_turn>\n<start_of_turn>model\na<end_of_turn>\n"
        "<start_of_turn>user\nu<end_of_turn>\n<start_of_turn>model\n"
    )


@pytest.mark.parametrize(
    ("marks", "ends"),
    [
        (["<|end|>", "<|user|>", "<|eot|>"], [2, 3, 5]),
        (["<|end|>", "<|return|>", "<|call|>"], [2, 4, 5]),
    ],
)
def test_end_tokens_are_known_by_their_text(tmp_path, marks, ends):
    path = write_header(
        tmp_path / "m.gguf", "llama", (), piece_keys(piece_tokenizer(special=marks))
    )
    assert list(open_source(path).end_tokens) == ends


def digit_keys(size=0, **changes):
    """Return the keys of a byte-level vocabulary that merges four digits, padded to `size`."""
    tokens = [*sorted(byte_tokenizer().get_vocab(with_added_tokens=False)), "12", "34", "1234"]
    tokens += [f"[{id}]" for id in range(len(tokens), size)]
    keys = {"tokens": tokens, "token_type": None, "merges": ["1 2", "3 4", "12 34"], "pre": None}
    return {f"tokenizer.ggml.{key}": value for key, value in (keys | changes).items()}


@pytest.mark.parametrize(
    ("marks", "pieces"),
    [
        ({128_009: "<|eot_id|>"}, ["12", "3", "4"]),
        ({151_643: "<|endoftext|>", 151_644: "<|im_start|>"}, ["1", "2", "3", "4"]),
    ],
)
def test_a_published_vocabulary_needs_no_name_for_its_splitter(read, marks, pieces):
    keys = digit_keys(max(marks) + 1, pre="default")
    for id, token in marks.items():
        keys["tokenizer.ggml.tokens"][id] = token
    found = read(keys)
    assert list(map(found.token, found.encode("1234"))) == pieces


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (digit_keys(), "does not say how text is split"),
        (digit_keys(pre="default"), "does not say how text is split"),
        (digit_keys(pre="qwen2", merges=None), "merges is missing"),
        (digit_keys(model="gemma4", merges=None), "merges is missing"),
        (digit_keys(pre="qwen2", merges=["1 2", "34"]), "merges has '34', which is not two tokens"),
        (digit_keys(pre="qwen2", add_bos_token=True), "no token is named as BOS"),
        (digit_keys(pre="qwen2", **{"metaspace.prepend_scheme": "first"}), "prepend_scheme"),
        (piece_keys(piece_tokenizer(), **{"metaspace.prepend_scheme": "last"}), "scheme 'last'"),
    ],
)
def test_a_tokenizer_that_cannot_be_known_is_refused(read, keys, cause):
    with pytest.raises(SourceError, match=cause):
        read(keys)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("deepseek-v3", "Hi|'Ll| |123|45|.a|\n|世界"),
        ("deepseek-coder", "Hi|'|Ll| |1|2|3|4|5|.|a|\n|世界"),
        ("falcon", "Hi|'|Ll| |123|45|.|a|\n|世界"),
        ("command-r", "Hi|'|Ll| |1|2|3|4|5|.|a|\n|世界"),
        ("tekken-num3", "Hi|'Ll| |12|345|.a|\n|世界"),
        ("kimi-k2", "Hi'Ll| |123|45|.a|\n|世界"),
        ("viking", "Hi'Ll| |1|2|3|4|5|.|a|\n|世界"),
    ],
)
def test_other_pre_tokenizers_split_as_their_models_do(read, name, words):
    tokenizer = Tokenizer.from_str(read({"tokenizer.ggml.pre": name}).definition)
    text = words.replace("|", "")
    spans = (span for _, span in tokenizer.pre_tokenizer.pre_tokenize_str(text))
    assert "|".join(text[slice(*span)] for span in spans) == words


def test_every_pre_tokenizer_loses_no_text(read):
    text = "It's 1234567 héllo,\r\n\t 世界 ok?  "
    for name in {splitter: name for name, splitter in SPLITTERS.items()}.values():
        tokenizer = read({"tokenizer.ggml.pre": name})
        assert tokenizer.decode(tokenizer.encode(text, add_special=False)) == text, name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("phi-3", {}),
        ("llama-spm", {}),
        ("llama-spm", {"tokenizer.ggml.scores": [-1000.0] * 32000}),
        ("gpt-2", {"tokenizer.ggml.pre": "default"}),
    ],
)
def test_real_vocabularies_give_their_published_ids(name, changes):
    if not (path := VOCABULARIES / f"ggml-vocab-{name}.gguf").exists():
        pytest.skip("llama.cpp's test vocabularies are not at hand")
    file = read_file(path)
    tokenizer = read_vocabulary(replace(file, metadata={**file.metadata, **changes}))
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, ids in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        assert tokenizer.encode(text, add_special=False) == list(map(int, ids.split()))
