"""GGUF files with rarer types and layouts, as llama.cpp and Ollama load them."""

import struct

import gguf
import numpy as np
import pytest

import lmcast
from lmcast import SourceError
from lmcast.export.gguf import export_gguf
from lmcast.families.opening import open_source
from lmcast.sources.gguf.file import read_file
from lmcast.sources.gguf.recoded import RECODED
from tests.checkpoints import random_ids, relative_error
from tests.converted import random_blocks, rewriting, write_blocky
from tests.families import write_family
from tests.graphs import constants_of, interpreted_logits, lowered
from tests.native import unoptimised

BY_NAME = {type.name: type for type in RECODED.values()}
IN_THE_PACKAGE = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S TQ1_0 TQ2_0 NVFP4".split()  # noqa: SIM905


@pytest.mark.parametrize("name", IN_THE_PACKAGE)
def test_each_type_keeps_the_values_that_the_gguf_package_reads(name):
    data = random_blocks(name, 5, 512)
    expected = gguf.dequantize(data, gguf.GGMLQuantizationType[name])
    assert expected.std() > 0 and np.array_equal(BY_NAME[name].unpack(data).decode(), expected)


@pytest.mark.parametrize(
    ("name", "byte", "levels"),
    [("Q1_0", 0b1101, [1, -1, 1, 1, -1, -1, -1, -1]), ("Q2_0", 0b11_10_01_00, [-1, 0, 1, 2])],
)
def test_the_types_of_one_and_two_bits_count_from_the_low_bit(name, byte, levels):
    record = np.frombuffer(struct.pack("<e", 0.25) + bytes([byte] * 16), np.uint8)[None]
    assert BY_NAME[name].unpack(record).decode().tolist() == [[x / 4 for x in levels] * 16]


def test_a_file_of_those_types_runs_with_its_values_and_says_what_widening_costs(tmp_path):
    path, ids = write_blocky(tmp_path / "m.gguf", IN_THE_PACKAGE), random_ids(20)
    with pytest.warns(match=r"no kernel reads IQ1_S, .*NVFP4, so .* from \d+.\d kB to \d+.\d kB"):
        bundle = lmcast.compile(path, tmp_path / "bundle", batch=1, kv="f32")
    with pytest.warns(match="no kernel reads"):
        graph = lowered(path, quant=None, kv="f32")
    assert relative_error(lmcast.load(bundle).logits(ids), interpreted_logits(graph, ids)) < 0.01


def exported(case, folder):
    changes = {"gpt-oss": {"swiglu_limit": 7.0}, "lfm2": {"conv_bias": False}}.get(case, {})
    source = write_family(folder / "source", case, **changes)
    export_gguf(str(source), path := folder / "m.gguf", "F32", {}, False, inexact=True)
    return path, constants_of(path)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    assert all(np.array_equal(found[name], expected[name]) for name in expected)


@pytest.mark.parametrize("case", ["gpt-oss", "lfm2", "gemma3", "gemma4-31b"])
def test_a_fused_qkv_is_cut_apart(tmp_path, case):
    path, expected = exported(case, tmp_path)
    with rewriting(path) as (_, tensors):
        for name in [name for name in tensors if ".attn_v." in name]:
            parts = [tensors.pop(name.replace("_v.", f"_{part}.")) for part in "qkv"]
            tensors[name.replace("_v.", "_qkv.")] = np.concatenate(parts)
    assert_same(constants_of(path), expected)


def test_the_scale_beside_a_matrix_or_a_stack_is_applied(tmp_path):
    path, expected = exported("gpt-oss", tmp_path)
    with rewriting(path) as (_, tensors):
        for module in ("blk.0.attn_q", "blk.1.ffn_up_exps"):
            weights = tensors[f"{module}.weight"]
            scales = np.exp2(np.arange(len(weights) if weights.ndim == 3 else 1) + 1).astype("f4")
            weights /= scales.reshape(-1, *[1] * (weights.ndim - 1))
            tensors |= {f"{module}.scale": scales, f"{module}.input_scale": scales}
    assert_same(constants_of(path), expected)


def test_nvfp4_keeps_its_codes_under_such_a_scale(tmp_path):
    matrix = read_file(write_blocky(tmp_path / "m.gguf", ["NVFP4"])).tensors["output.weight"]
    scaled = matrix.scaled(np.full(300, 0.3, np.float32))
    assert scaled.format.name == "fp4g16-f32"
    assert np.allclose(scaled.read(), matrix.read() * 0.3, rtol=1e-6, atol=0)


def test_ollamas_gpt_oss_has_other_names(tmp_path):
    path, expected = exported("gpt-oss", tmp_path)
    renames = {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_": "ffn_"}
    with rewriting(path) as (keys, tensors):
        del keys["gpt-oss.expert_feed_forward_length"], keys["gpt-oss.rope.scaling.type"]
        keys |= {key.replace("gpt-oss", "gptoss"): keys.pop(key) for key in list(keys)}
        keys["general.architecture"] = "gptoss"
        for old, new in renames.items():
            tensors |= {name.replace(old, new): tensors.pop(name) for name in list(tensors)}
    assert_same(constants_of(path), expected)


@pytest.mark.parametrize(
    ("case", "tensor", "mark"),
    [
        ("gemma3", "v.post_layernorm.bias", "<start_of_turn>model"),
        ("gemma4-31b", "a.conv1d.0.weight", "<|turn>model"),
        ("lfm2", None, "<|im_start|>assistant"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*only the text model")
def test_ollamas_files_chat_with_no_template_of_their_own(tmp_path, case, tensor, mark):
    path, expected = exported(case, tmp_path)
    with rewriting(path) as (keys, tensors):
        del keys["tokenizer.chat_template"]
        if tensor:
            tensors[tensor] = np.ones(4, np.float32)
        else:
            tensors["output_norm.weight"] = tensors.pop("token_embd_norm.weight")
    assert constants_of(path).keys() == expected.keys()
    chat = [{"role": "user", "content": "Hi"}]
    with unoptimised(), lmcast.load(path, batch=1) as model:
        assert mark in open_source(path).tokenizer.decode(model.tokenize(chat))
        assert len(model.generate(chat, max_tokens=3, ignore_eos=True).tokens) == 3


@pytest.mark.parametrize("item", [b"\x9c", struct.pack("<Q", 2) + b"ab"], ids=["numbers", "texts"])
def test_a_header_of_lists_is_held_as_its_bytes(tmp_path, item):
    count = 400_000 // len(item)
    value = struct.pack("<IIQ", 9, 1 if len(item) == 1 else 8, count) + item * count
    (path := tmp_path / "m.gguf").write_bytes(
        b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + value
    )
    file = read_file(path)
    assert len(file.metadata["k"].data) == 400_000 and "items" not in vars(file.metadata["k"])
    assert file.get("k", list) == [-100 if len(item) == 1 else "ab"] * count


def test_a_header_with_countless_keys_is_refused_before_they_are_read(tmp_path):
    path = tmp_path / "m.gguf"
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 200_000) + bytes(13 * 200_000))
    with pytest.raises(SourceError, match="a list of 200,000 items"):
        read_file(path)


@pytest.mark.filterwarnings("ignore:.*widened to f32")
def test_the_sampling_of_a_file_is_that_of_a_generation_config(tmp_path):
    keys = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    path = write_blocky(tmp_path / "m.gguf", **keys, **{"general.sampling.penalty_repeat": 1.1})
    expected = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1, "repeat_last_n": 64}
    assert open_source(path).generation == expected
    export_gguf(str(path), tmp_path / "again.gguf", "F32", {}, False, inexact=True)
    assert open_source(tmp_path / "again.gguf").generation == expected
