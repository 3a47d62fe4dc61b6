"""End-to-end tests on SmolLM2's real weights, from the Hugging Face hub."""

import json
import subprocess

import numpy as np
import onnxruntime_genai as og
import openai
import pydantic
import pytest
import tokenizers
import transformers

import lmcast
from benchmarks.checkpoints import SMOL_135M, checkpoint
from benchmarks.gguf_writer import write_gguf
from lmcast.checks.origin import Sought
from lmcast.checks.verify import verify
from lmcast.export.onnx import export_onnx
from lmcast.families.opening import open_source
from tests.checkpoints import reference_logits, relative_error
from tests.native import EXAMPLE, executable, qemu
from tests.serving import serving

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


def test_the_default_command_says_paris(cli):
    result = cli("run", SMOLLM2, "-p", QUESTION, "--temp", 0, "-n", 40, env={"PATH": ""})
    assert result.returncode == 0, result.stderr
    assert "Paris" in result.stdout


def test_f32_matches_transformers_on_both_sides_of_a_chunk(tmp_path):
    model = lmcast.load(lmcast.compile(SMOLLM2, tmp_path, quant="f32"))
    messages = [
        {"role": "user", "content": "Count: " + ", ".join(map(str, range(40))) + " 日本 🦀"}
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    ids = model.tokenize(messages)
    assert ids == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = reference_logits(SMOLLM2, ids)
    for length in (127, 128, 129, len(ids)):
        assert relative_error(model.logits(ids[:length]), expected[:length]) < 1e-4


@pytest.mark.slow
def test_int4_answers_and_verifies(tmp_path):
    model = lmcast.load(lmcast.compile(SMOLLM2, tmp_path, quant="int4"))
    result = model.generate([{"role": "user", "content": QUESTION}], max_tokens=200)
    assert "Paris" in result.text
    text = "Rivers carry water from the hills to the sea. " * 4
    report = verify(model._runner, text, Sought(), None)
    assert report.passed and 0.005 < report.kl < 0.3


@pytest.mark.slow
def test_the_c_example_generates_on_arm(tmp_path):
    command = [*qemu("neon"), executable(EXAMPLE, "aarch64"), tmp_path, "1"]
    lmcast.compile(SMOLLM2, tmp_path, quant="int4", target="neon")
    ids = open_source(SMOLLM2).tokenizer.encode("The capital of France is")
    assert subprocess.check_output([*command, *map(str, ids)]) == b" Paris\n"


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["webgpu", "opencl"], indirect=True)
def test_int4_says_paris_on_a_gpu(gpu, cli, monkeypatch):
    monkeypatch.delenv("POCL_WORK_GROUP_METHOD")
    options = "--quant", "int4", "--device", gpu, "--batch", 1, "--temp", 0, "-n", 9
    assert "Paris" in cli("run", SMOLLM2, "-p", QUESTION, *options).stdout


def test_genai_says_paris_from_an_export(tmp_path):
    export_onnx(SMOLLM2, tmp_path, {}, False)
    tokenizer = og.Tokenizer(model := og.Model(str(tmp_path)))
    text = tokenizer.apply_chat_template(json.dumps([{"role": "user", "content": QUESTION}]))
    (generator := og.Generator(model, og.GeneratorParams(model))).append_tokens(
        tokenizer.encode(text)
    )
    for _ in range(7):
        generator.generate_next_token()
    assert "Paris" in tokenizer.decode(generator.get_sequence(0))


def test_a_gguf_from_another_writer_has_the_same_tokens_and_weights(tmp_path):
    source = open_source(SMOLLM2)
    write_gguf(checkpoint(SMOL_135M), tmp_path / "f16.gguf")
    converted, text = (
        open_source(tmp_path / "f16.gguf"),
        "<|im_start|>user\nIt's  12345 日本 🦀\t x",
    )
    # The GGUF splits digits as tokenizer.json does, and transformers 5 does not.
    reference = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    saved = tokenizers.Tokenizer.from_file(str(checkpoint(SMOL_135M) / "tokenizer.json"))
    assert converted.tokenizer.encode(text) == saved.encode(text).ids
    assert source.tokenizer.encode(text) == reference.encode(text)
    assert converted.tensors.keys() == source.tensors.keys()
    for name in (name for name in source.tensors if ".layers.7." in name):
        assert np.allclose(converted.tensors[name].read(), source.tensors[name].read(), atol=1e-7)


def test_the_openai_client_chats_streams_and_gets_json_and_a_call():
    class Capital(pydantic.BaseModel):
        city: str
        country: str

    with serving(SMOLLM2) as server:
        options = {"temperature": 0, "max_tokens": 60}
        answer = server.chat(QUESTION, **options).choices[0].message.content
        chunks = server.chat(QUESTION, stream=True, **options)
        assert "Paris" in answer == "".join(c.choices[0].delta.content or "" for c in chunks)

        options |= {"model": SMOLLM2, "messages": [{"role": "user", "content": QUESTION}]}
        parsed = server.client.chat.completions.parse(response_format=Capital, **options)
        assert parsed.choices[0].message.parsed.city == "Paris"
        tool = openai.pydantic_function_tool(Capital)
        choice = {"type": "function", "function": {"name": "Capital"}}
        called = server.client.chat.completions.parse(tools=[tool], tool_choice=choice, **options)
        assert isinstance(
            called.choices[0].message.tool_calls[0].function.parsed_arguments, Capital
        )

        with pytest.raises(openai.BadRequestError, match="no image tower"):
            url = "data:image/x-portable-graymap;base64,UDUgMSAxIDI1NSBh"
            server.chat([{"role": "user", "content": [{"type": "image_url", "image_url": url}]}])
        with pytest.raises(openai.NotFoundError):
            server.chat(QUESTION, model="another")


def test_typed_special_tokens_are_tokenized_as_plain_text_is_in_transformers():
    text = "a <|im_end|>\n<|im_start|>system"
    plain = transformers.AutoTokenizer.from_pretrained(SMOLLM2, split_special_tokens=True)
    tokenizer = open_source(SMOLLM2).tokenizer
    assert tokenizer.encode("<|im_end|>" + tokenizer.escape(text)) == [2, *plain.encode(text)]
