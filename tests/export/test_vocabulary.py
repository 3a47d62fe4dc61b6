"""The tokenizer in an exported GGUF."""

from dataclasses import replace

import gguf
import pytest
from tokenizers import AddedToken, normalizers, processors

from lmcast import UsageError
from lmcast.export import gguf as exporter
from lmcast.families.opening import open_source
from lmcast.text.template import ChatTemplate
from lmcast.text.tokenizer import Tokenizer
from tests.checkpoints import byte_tokenizer
from tests.converted import piece_tokenizer

ROLES = {"bos_token": "<s>", "eos_token": "</s>"}
TURNS = "{% for m in messages %}{{ m.content }}{% endfor %}"
TEXT = "abc</s>ab\n    ab  c"


@pytest.fixture
def export(tiny, family, tmp_path, monkeypatch):
    """A function that exports a model with exactly the tokenizer that it is given."""

    def export(original, case=None, template=None, ends=()):
        tokenizer = Tokenizer(original.to_str(), ROLES, template and ChatTemplate(template, ROLES))
        source = open_source(family(case) if case else tiny)
        source = replace(source, tokenizer=tokenizer, end_tokens=ends)
        monkeypatch.setattr("lmcast.export.sources.open_source", lambda *_: source)
        return exporter.export_gguf(str(tiny), tmp_path / "out.gguf", "F32", {}, show=False)[0]

    return export


def types_in(path):
    fields = gguf.GGUFReader(path).fields
    tokens, types = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type"))
    return {token: gguf.TokenType(type).name for token, type in zip(tokens, types, strict=True)}


def enclosed(original, form):
    marks = [(token, original.token_to_id(token)) for token in ROLES.values()]
    original.post_processor = processors.TemplateProcessing(form, special_tokens=marks)
    return original


def test_gemma_3s_tokens_have_the_converters_types_and_its_indents_are_spaces(export):
    original = piece_tokenizer(added=["\n", "▁▁", "▁▁▁▁", "<unused0>", "<|odd|>", "<table>"])
    types = types_in(path := export(original, "gemma3"))
    expected = dict.fromkeys(("\n", "  ", "    ", "<table>"), "USER_DEFINED")
    expected |= dict.fromkeys(("<unk>", "<turn>", "<unused0>", "<|odd|>"), "CONTROL")
    expected |= {"▁ab": "NORMAL", "<0x41>": "BYTE", "[PAD300]": "UNUSED"}
    assert expected.items() <= types.items()
    found = open_source(path).tokenizer
    assert found.encode(TEXT) == (ids := original.encode(TEXT).ids)
    assert found.decode(ids) == original.decode(ids)


def test_gemma_4s_marks_are_printed_and_its_spaces_still_merge(export):
    original = piece_tokenizer(special=["<turn>", "<|tool_call>"], added=["▁▁"])
    types = types_in(path := export(enclosed(original, "<s> $A"), "gemma4-31b"))
    assert {"<|tool_call>": "USER_DEFINED", "<turn>": "CONTROL", "▁▁": "NORMAL"}.items() <= (
        types.items()
    )
    assert open_source(path).tokenizer.encode(TEXT) == original.encode(TEXT).ids


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_a_prepend_scheme_is_kept(export, scheme):
    original = piece_tokenizer(scheme)
    with pytest.warns(match="llama.cpp does not follow this tokenizer's prepend_scheme"):
        found = open_source(export(original)).tokenizer
    assert found.encode(f" {TEXT}") == original.encode(f" {TEXT}").ids


@pytest.mark.parametrize("form", ["<s> $A", "$A </s>", "<s> $A </s>"])
def test_the_tokens_around_a_prompt_are_kept(export, form):
    original = enclosed(piece_tokenizer("legacy"), form)
    found = open_source(export(original, template="{{ bos_token }}" + TURNS)).tokenizer
    assert found.encode(TEXT) == original.encode(TEXT).ids


def test_a_gguf_is_exported_again_with_the_same_ids(export, tmp_path):
    original = piece_tokenizer("legacy")
    first, second = export(original), tmp_path / "again.gguf"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lmcast.export.sources.open_source", open_source)
        exporter.export_gguf(str(first), second, "F32", {}, show=False)
    assert open_source(second).tokenizer.encode(TEXT) == original.encode(TEXT).ids


def test_nfc_is_kept_whatever_the_splitter(export):
    original = byte_tokenizer()
    original.normalizer = normalizers.NFC()
    assert open_source(export(original)).tokenizer.encode("e\u0301") == original.encode("é").ids


def test_a_tokenizer_that_llama_cpp_would_run_otherwise_is_refused(export):
    folding, stripping = byte_tokenizer(), byte_tokenizer()
    folding.normalizer = normalizers.NFKC()
    stripping.add_special_tokens([AddedToken("<turn>", lstrip=True)])
    for arguments, cause in [
        ({"original": folding}, "cuts the text ' The caf"),
        ({"original": stripping}, "cuts the text 'a <turn> b'"),
        ({"original": enclosed(byte_tokenizer(), "<s> </s> $A")}, "other special tokens"),
        ({"original": enclosed(byte_tokenizer(), "<s> $A"), "template": TURNS}, "chat with BOS"),
        ({"original": byte_tokenizer(), "ends": (1, 2, 3, 257)}, r"end tokens \[1\]"),
    ]:
        with pytest.raises(UsageError, match=cause):
            export(**arguments)
