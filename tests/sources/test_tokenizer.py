"""A checkpoint gives the same tokens and chat text in lmcast as in `transformers`."""

import io
import json
from functools import cache
from pydoc_data.topics import topics

import pytest
import sentencepiece
import transformers
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

import lmcast
from lmcast import SourceError
from lmcast.checks.origin import Sought
from lmcast.checks.verify import verify
from lmcast.families.opening import open_source
from lmcast.families.registry import TEXT_MODELS, VISION_MODELS
from lmcast.runtime.runner import Runner
from lmcast.sources.folder import Folder
from lmcast.sources.tokenizer import read_tokenizer
from tests.checkpoints import write_llama
from tests.native.calls import Native

TEXTS = [
    "the value</s>the result",
    "<s> the </s> value <s>\n",
    "  if  12 or 345:\n    return 'é' + 'e\u0301'  日本",
    "a <new> b<new>c <other> d<|endoftext|>e<eos>",
]
MESSAGES = [{"role": "user", "content": "hi"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
NAMED = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


@cache
def definition(alphabet):
    """Return a `tokenizer.json`: Llama 2's kind from `transformers` 4, or a byte-level one."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=alphabet == "pieces"))
    special, symbols = ["<unk>", "<s>", "</s>"], []
    if alphabet == "pieces":
        special += [f"<0x{byte:02X}>" for byte in range(256)]
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    else:
        steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        symbols = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=special, initial_alphabet=symbols, show_progress=False
    )
    tokenizer.train_from_iterator([topics["assignment"]], trainer)
    tokenizer.decoder = decoders.ByteLevel()
    if alphabet == "pieces":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(steps), None
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    content = json.loads(tokenizer.to_str())
    return content | {"added_tokens": content["added_tokens"][:3]}


def write(folder, alphabet="bytes", model_type="llama", files=None, **settings):
    defaults = {
        "config.json": {"model_type": model_type},
        "tokenizer.json": definition(alphabet),
        "tokenizer_config.json": settings,
    }
    for name, content in (defaults | (files or {})).items():
        if content is not None:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def assert_same_tokens(folder):
    ours, reference = (
        open_source(folder).tokenizer,
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    assert ours.special_tokens == reference.special_tokens_map
    for text in TEXTS:
        ids = reference.encode(text, add_special_tokens=False)
        assert ours.encode(text, add_special=False) == ids
        assert ours.decode(ids) == reference.decode(ids, skip_special_tokens=True)
    assert ours.encode("the") == reference.encode("the")


@pytest.mark.parametrize(
    ("alphabet", "model_type", "settings"),
    [
        ("pieces", "llama", {}),
        ("pieces", "llama", {"tokenizer_class": "LlamaTokenizer"}),
        ("pieces", "llama", {"tokenizer_class": "LlamaTokenizerFast", "legacy": False}),
        ("pieces", "llama", {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        ("pieces", "llama", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
        ("pieces", "llama", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False}),
        ("pieces", "llama", {"tokenizer_class": "PreTrainedTokenizerFast", "legacy": False}),
        ("pieces", "mistral", {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
        ("pieces", "phi3", {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
        ("pieces", "gemma3_text", {}),
        ("pieces", "gemma3_text", {"tokenizer_class": "LlamaTokenizer"}),
        ("pieces", "gemma4_text", {}),
        ("pieces", "gemma4_text", {"tokenizer_class": "GemmaTokenizer"}),
        ("bytes", "llama", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
        ("bytes", "llama", {"tokenizer_class": "GPT2Tokenizer"}),
        ("bytes", "llama", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
        ("bytes", "llama", {"tokenizer_class": "Qwen2Tokenizer", "add_bos_token": True}),
        ("bytes", "llama", {"tokenizer_class": "Qwen3_5Tokenizer"}),
        ("bytes", "llama", {"tokenizer_class": "GPTNeoXTokenizer", "add_bos_token": True}),
        ("bytes", "llama", {"tokenizer_class": "CohereTokenizer"}),
        ("bytes", "llama", {"tokenizer_class": "NoSuchTokenizer"}),
        ("bytes", "qwen2", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("bytes", "qwen3", {}),
        ("bytes", "qwen3", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("bytes", "lfm2", {}),
        ("bytes", "smolvlm", {"tokenizer_class": "GPT2Tokenizer"}),
        ("bytes", "idefics3", {"tokenizer_class": "GPT2Tokenizer"}),
    ],
)
def test_the_class_and_its_settings_decide_the_tokens(tmp_path, alphabet, model_type, settings):
    assert_same_tokens(write(tmp_path, alphabet, model_type, **NAMED, **settings))


@pytest.mark.parametrize("named", [None, "GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizer"])
@pytest.mark.parametrize(
    "model_type",  # the encoders' classes take other kinds of vocabulary, as in test_pooling.py
    sorted({*TEXT_MODELS, *VISION_MODELS} - {"bert", "xlm-roberta"} & {*CONFIG_MAPPING_NAMES}),
)
def test_every_family_takes_the_class_that_transformers_does(tmp_path, model_type, named):
    is_sentencepiece = named == "LlamaTokenizer" or (not named and "gemma" in model_type)
    if model_type.startswith(("qwen2", "qwen3_5")):  # a forced class garbles SentencePiece
        is_sentencepiece = False
    alphabet = "pieces" if is_sentencepiece else "bytes"
    assert_same_tokens(write(tmp_path, alphabet, model_type, **NAMED, tokenizer_class=named))


def listed(*tokens):
    entries = [{"content": text, "special": True, "normalized": False} for text in NAMED.values()]
    return dict(zip((1, 2, 0, 600, 601), [*entries, *tokens], strict=False))


@pytest.mark.parametrize("name", ["TokenizersBackend", "Qwen2Tokenizer"])
@pytest.mark.parametrize(
    ("settings", "files"),
    [
        ({}, {}),
        ({}, {"special_tokens_map.json": NAMED}),
        (NAMED, {"special_tokens_map.json": {"eos_token": {"content": "<new>", "lstrip": True}}}),
        (NAMED, {"special_tokens_map.json": {"additional_special_tokens": ["<new>"]}}),
        (NAMED, {"added_tokens.json": {"<other>": 601, "<new>": 600}}),
        (NAMED | {"pad_token": "<other>", "image_token": "<new>"}, {}),
        (NAMED | {"additional_special_tokens": ["<other>", "<new>"]}, {}),
        (NAMED | {"extra_special_tokens": {"boi_token": "<new>"}}, {}),
        (NAMED | {"added_tokens_decoder": listed({"content": "<new>", "rstrip": True})}, {}),
        (
            NAMED | {"added_tokens_decoder": listed() | {2: {"content": "</s>", "rstrip": True}}},
            {
                "special_tokens_map.json": {"eos_token": "<new>"},
                "added_tokens.json": {"<new>": 600},
            },
        ),
    ],
)
def test_tokens_are_taken_from_each_file_in_its_order(tmp_path, name, settings, files):
    assert_same_tokens(write(tmp_path, files=files, tokenizer_class=name, **settings))


@pytest.mark.parametrize("adds", [{}, {"add_bos_token": True}, {"add_eos_token": True}])
def test_a_vocabulary_and_merges_are_enough_without_a_tokenizer_json(tmp_path, adds):
    model = definition("bytes")["model"]
    merges = "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in model["merges"])
    files = {"tokenizer.json": None, "vocab.json": model["vocab"], "merges.txt": merges}
    assert_same_tokens(write(tmp_path, "bytes", "qwen2", files, **NAMED, **adds))


@cache
def sentencepiece_model(**changes):
    """Return a `tokenizer.model` that is trained with Llama 2's settings, but for the `changes`."""
    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    settings |= {"remove_extra_whitespaces": False, "vocab_size": 600, "minloglevel": 2}
    lines, file = iter(topics["assignment"].splitlines()), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=file, **(settings | changes)
    )
    return file.getvalue()


@pytest.mark.parametrize(
    ("model_type", "settings", "changes"),
    [
        ("llama", {"legacy": False, "add_bos_token": True}, {}),
        ("llama", {"legacy": True}, {"user_defined_symbols": "<new>"}),
        ("mistral", {"legacy": False, "add_bos_token": True}, {}),
        ("phi3", {}, {"control_symbols": "<other>"}),
        ("gemma3_text", {"tokenizer_class": "GemmaTokenizer"}, {"add_dummy_prefix": False}),
    ],
)
def test_sentencepieces_file_is_enough_without_a_tokenizer_json(
    tmp_path, model_type, settings, changes
):
    settings = {"tokenizer_class": "LlamaTokenizer"} | settings
    write(tmp_path, "pieces", model_type, {"tokenizer.json": None}, **NAMED, **settings)
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model(**changes))
    assert_same_tokens(tmp_path)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("legacy", [False, True])
def test_tokens_that_were_added_to_that_file_stay_whole(tmp_path, model_type, legacy):
    files = {"tokenizer.json": None, "added_tokens.json": {"<new>": 600, "<other>": 601}}
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy}
    write(tmp_path, "pieces", model_type, files, **NAMED, **settings)
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model())
    assert_same_tokens(tmp_path)


def test_an_adapters_own_such_file_comes_before_the_tokenizer_of_its_base(tmp_path):
    write(tmp_path, files={"tokenizer.json": None}, **NAMED)
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model(user_defined_symbols="日本"))
    found = read_tokenizer(Folder(tmp_path, "m"), {}, {}, json.dumps(definition("pieces")))
    assert found.token_id("日本") == 3


def test_a_git_lfs_pointer_in_place_of_that_file_is_named(tmp_path):
    write(tmp_path, files={"tokenizer.json": None, "tokenizer.model": "version https://git-lfs."})
    with pytest.raises(SourceError, match="Git LFS pointer"):
        open_source(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"add_dummy_prefix": False, "byte_fallback": False},
        {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True},
    ],
)
def test_with_no_class_that_file_gives_the_ids_of_sentencepiece(tmp_path, changes):
    write(tmp_path, files={"tokenizer.json": None})
    (tmp_path / "tokenizer.model").write_bytes(model := sentencepiece_model(**changes))
    ours = open_source(tmp_path).tokenizer
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model)
    for text in ("  if  12 or 345:\n    return 'é' ﬁ  日本  ", topics["assert"]):
        assert ours.encode(text) == theirs.encode(text)


def test_a_bundle_from_that_file_is_verified_and_tokenizes_in_c_too(tmp_path):
    source = write_llama(tmp_path / "m", vocab_size=600)
    (source / "tokenizer.json").unlink()
    (source / "tokenizer.model").write_bytes(sentencepiece_model())
    runner = Runner(lmcast.compile(source, tmp_path / "bundle", quant="f32", batch=1))
    assert verify(runner, topics["assert"], Sought(), None).passed
    text = "the  value é"
    assert Native(tmp_path / "bundle").tokenize(text) == open_source(source).tokenizer.encode(text)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("vocab.json", lambda: b"{}", "needs merges.txt"),
        ("merges.txt", lambda: b"a b", "needs vocab.json"),
        ("tokenizer.model", lambda: sentencepiece_model()[:3000], "is damaged"),
        ("tokenizer.model", lambda: b"IQ== 0\nIg== 1\n", "is damaged, or is not a BPE model"),
    ],
)
def test_a_file_that_gives_no_tokenizer_is_named(tmp_path, name, content, cause):
    (write(tmp_path, files={"tokenizer.json": None}) / name).write_bytes(content())
    with pytest.warns(match=f"{name} is left unread, because it {cause}"):
        assert open_source(tmp_path).tokenizer is None


def test_a_tokenizer_saved_for_this_version_of_transformers_is_preferred(tmp_path):
    files = {"tokenizer.4.0.json": definition("pieces"), "tokenizer.9.0.json": definition("bytes")}
    assert_same_tokens(write(tmp_path, files=files, fast_tokenizer_files=list(files), **NAMED))


def test_mistrals_way_to_split_words_is_corrected_if_the_settings_ask(tmp_path):
    large = json.loads(json.dumps(definition("bytes")))
    large["model"]["vocab"] |= {f"unused{id}": id for id in range(600, 100_100)}
    write(tmp_path, "bytes", "mistral", {"tokenizer.json": large}, fix_mistral_regex=True)
    assert_same_tokens(tmp_path)
    assert r"\\p{Lu}" in open_source(tmp_path).tokenizer.definition


def test_a_class_for_another_alphabet_does_not_garble_text(tmp_path):
    tokenizer = open_source(write(tmp_path, "bytes", "gemma3_text", **NAMED)).tokenizer
    assert tokenizer.decode(tokenizer.encode("the value é")) == "the value é"


def named(**templates):
    return [{"name": name, "template": source} for name, source in templates.items()]


@pytest.mark.parametrize(
    ("setting", "files"),
    [
        ("config {{ eos_token }}", {}),
        ("config", {"chat_template.jinja": "file\n", "chat_template.json": {"chat_template": "j"}}),
        (named(rag="rag", default="\n  {% if true %}a{% endif %}  ", tool_use="\nb\n\n"), {}),
        (
            named(default="config", tool_use="config"),
            {
                "chat_template.jinja": "{% macro m() %}plain{% endmacro %}{{ m() }}\n",
                "additional_chat_templates/tool_use.jinja": "{{ tools[0].function.name }}\n",
            },
        ),
    ],
)
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_the_template_is_the_one_that_transformers_takes(tmp_path, setting, files, tools):
    write(tmp_path, files=files, chat_template=setting, **NAMED)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        MESSAGES, tools=tools, tokenize=False, add_generation_prompt=True
    )
    template = open_source(tmp_path).tokenizer.template
    assert template.render(MESSAGES, variables={"tools": tools}) == expected


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_vision_model_takes_the_template_from_its_processor(tmp_path, count):
    places = {
        "chat_template.jinja": "file",
        "chat_template.json": {"chat_template": "older file"},
        "processor_config.json": {"chat_template": "processor"},
    }
    files = {"config.json": {"model_type": "idefics3", "vision_config": {}}}
    write(tmp_path, files=files | dict(list(places.items())[:count]), chat_template="tokenizer")
    settings, _ = transformers.ProcessorMixin.get_processor_dict(tmp_path)
    assert open_source(tmp_path).tokenizer.template.source == settings["chat_template"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"chat_template": named(rag="x")}, "no default chat template, only rag"),
        ({"chat_template": 5}, "chat_template is not a template"),
        ({"split_special_tokens": True}, "sets split_special_tokens"),
        ({"added_tokens_decoder": {"x": {}}}, "lists a bad token"),
    ],
)
def test_unsupported_or_malformed_settings_are_refused(tmp_path, settings, cause):
    with pytest.raises(SourceError, match=cause):
        open_source(write(tmp_path, **settings))


def test_a_broken_link_is_not_an_absent_template(tmp_path):
    (write(tmp_path) / "chat_template.jinja").symlink_to(tmp_path / "gone")
    with pytest.raises(SourceError, match=r"cannot read .*chat_template\.jinja"):
        open_source(tmp_path)
