"""Streamed text adds up to the whole text, and ends at stop strings."""

from types import SimpleNamespace

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, processors

from lmcast.runtime.prompts import Prompts
from lmcast.text.streaming import Detokenizer, StopFilter
from lmcast.text.template import ChatTemplate
from lmcast.text.tokenizer import Tokenizer
from tests.checkpoints import TEMPLATE, byte_tokenizer


def sentencepiece_like():
    """Return a tokenizer like Llama 2's, with ▁ for spaces, byte fallback and BOS.

    Its decoder strips the first space.
    """
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    inner = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    inner.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    inner.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    inner.add_special_tokens(["<s>"])
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    inner.enable_truncation(3)
    special = {"bos_token": "<s>"}
    return Tokenizer(inner.to_str(), special, ChatTemplate(TEMPLATE, special))


BYTES, PIECES = Tokenizer(byte_tokenizer().to_str(), {}, None), sentencepiece_like()
TEXT = st.text("ab \n日本é🦀👩‍💻", min_size=1, max_size=12)


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["bytes", "pieces"])
@given(prompt=TEXT, answer=TEXT)
def test_pieces_join_to_the_text_and_never_show_half_a_character(tokenizer, prompt, answer):
    prompt = "b" + prompt + "b" * (tokenizer is PIECES and prompt.endswith(" "))
    head, whole = tokenizer.encode(prompt), tokenizer.encode(prompt + answer)
    stream = Detokenizer(tokenizer, head)
    pieces = [stream.push(token) for token in whole[len(head) :]]
    assert "".join(pieces) == answer
    assert stream.flush() == ""


def test_an_unfinished_character_comes_out_at_the_end():
    stream = Detokenizer(BYTES)
    assert [stream.push(token) for token in BYTES.encode("a🦀")[:3]] == ["a", "", ""]
    assert stream.flush() == "\ufffd"


def test_an_id_beyond_the_tokenizer_gives_no_text():
    stream = Detokenizer(BYTES)
    assert [stream.push(token) for token in [*BYTES.encode("a"), 300, *BYTES.encode("b")]] == [
        "a",
        "",
        "b",
    ]


@pytest.mark.parametrize("prompt", ["a b a b", "<s>a b", [{"role": "user", "content": "a"}]])
def test_a_prompt_has_exactly_one_bos_and_is_never_truncated(prompt):
    ids = (
        Prompts(
            SimpleNamespace(
                task="generate",
                vocabulary=1000,
                end_tokens=[],
                images=None,
                placeholders=[],
                has_resume_points=False,
            ),
            PIECES,
            None,
        )
        .encode(prompt, None)
        .tokens
    )
    assert ids[0] == 0 and ids.count(0) == 1
    assert len(ids) > 3


@given(st.lists(st.text("abc", max_size=3), max_size=12), st.text("abc", min_size=1, max_size=4))
def test_no_part_of_a_stop_string_leaks(pieces, stop):
    stops, shown = StopFilter([stop, "never"]), ""
    for piece in pieces:
        shown += stops.push(piece)
        if stops.found:
            break
    else:
        shown += stops.push("", is_last=True)
    assert shown == "".join(pieces).partition(stop)[0]
    assert stops.found == (stop if stop in "".join(pieces) else None)
