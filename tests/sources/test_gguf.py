"""The GGUF container and its tensor types. tests/export/test_gguf.py covers the families."""

import json
import struct

import gguf
import numpy as np
import pytest

import lmcast
from lmcast import SourceError, UsageError
from lmcast.families.opening import open_source
from lmcast.sources.gguf.blocks import TYPES, Blocks
from tests.checkpoints import random_ids, relative_error
from tests.converted import OLLAMA_TOKENS, random_blocks, write_blocky, write_ollama
from tests.graphs import constants_of, interpreted_logits, lowered
from tests.vision import write_vision

BLOCKS = [type for type in TYPES.values() if isinstance(type, Blocks)]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A Llama whose matrices take every type in turn."""
    return write_blocky(tmp_path_factory.mktemp("gguf") / "mixed.gguf")


@pytest.mark.parametrize("type", BLOCKS, ids=lambda type: type.name)
def test_each_type_keeps_the_values_that_the_gguf_package_reads(type):
    data = random_blocks(type.name, 5, 512)
    coded = type.unpack(data)
    expected = gguf.dequantize(data, gguf.GGMLQuantizationType[type.name])
    assert np.array_equal(coded.decode(), expected)
    if type.write_factors or not type.format.factored:
        assert np.array_equal(type.pack(coded), data.ravel())


def test_a_file_of_every_type_compiles_with_its_values_kept(mixed, tmp_path, recwarn):
    bundle = lmcast.compile(mixed, tmp_path, activations="float", kv="f32", batch=1)
    assert not [w for w in recwarn if "rounded" in str(w.message)]
    with pytest.warns(match="widened to f32"):
        expected = interpreted_logits(lowered(mixed), random_ids(20))
    assert relative_error(lmcast.load(bundle).logits(random_ids(20)), expected) < 1e-4
    formats = {
        t["format"] for t in json.loads((bundle / "manifest.json").read_text())["tensors"].values()
    }
    # The file has one matrix too few for every type, so MXFP4 has the next test.
    assert formats >= {type.format.name for type in TYPES.values()} - {"mxfp4"}


def test_a_dense_file_in_mxfp4_compiles_with_its_values_kept(tmp_path):
    path, ids = write_blocky(tmp_path / "model.gguf", ["MXFP4"]), random_ids(20)
    bundle = lmcast.compile(path, tmp_path / "bundle", activations="float", kv="f32", batch=1)
    with pytest.warns(match="widened to f32"):
        expected = interpreted_logits(lowered(path), ids)
    assert relative_error(lmcast.load(bundle).logits(ids), expected) < 1e-4


def test_only_finer_matrices_are_rounded_again_and_a_warning_says_so(mixed):
    with pytest.warns(match=r"\d+ quantised matrices of the source are rounded again"):
        constants = lowered(mixed, quant="int4").constants.values()
    for matrix in (c for c in constants if getattr(c.stored.format, "bits", 99) <= 4):
        assert matrix.type.format == matrix.stored.format


def test_a_size_or_calibration_never_spoils_values_that_could_stay(tmp_path):
    path = write_blocky(tmp_path / "m.gguf", ["Q4_0"])
    constants = lowered(path, quant=None, size="1GB").constants.values()
    assert {c.type.format.name for c in constants} == {"f32", "int4g32"}
    with pytest.raises(UsageError, match="here none are"):
        lmcast.compile(path, tmp_path / "out", calibrate=True)


def test_splits_read_like_one_file_and_a_missing_one_is_named(mixed, tmp_path):
    write_blocky(tmp_path / "m.gguf", split_max_tensors=10)
    splits = sorted(tmp_path.glob("*.gguf"))
    whole = open_source(mixed).tensors
    for name in (tmp_path, splits[1]):
        parts = open_source(name).tensors
        assert parts.keys() == whole.keys()
        assert all(np.array_equal(parts[n].read(), whole[n].read()) for n in whole)
    splits[2].unlink()
    with pytest.raises(
        SourceError, match=f"split 3 of {len(splits)}.*{splits[2].name}, is missing"
    ):
        open_source(splits[0])


@pytest.mark.parametrize("share", [0, 1e-6, 1e-5, 1e-4, 1e-3, 0.5, 0.9999])
def test_a_cut_off_file_is_refused(mixed, tmp_path, share):
    data = mixed.read_bytes()
    (path := tmp_path / "cut.gguf").write_bytes(data[: int(len(data) * share)])
    with pytest.raises(SourceError, match="cut off"):
        open_source(path)


def test_no_claim_in_the_header_is_trusted(mixed, tmp_path):
    data = mixed.read_bytes()
    name = data.index(b"token_embd.weight") + len("token_embd.weight")
    tokens = data.index(b"tokenizer.ggml.tokens") + len("tokenizer.ggml.tokens") + 8
    for at in (8, 16, 24, tokens, tokens + 8, name + 4, name + 12, name + 24):
        (path := tmp_path / f"{at}.gguf").write_bytes(
            data[:at] + struct.pack("<Q", 1 << 60) + data[at + 8 :]
        )
        with pytest.raises(SourceError, match="damaged"):
            open_source(path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"types": ["Q8_K"]}, "token_embd.weight has the type Q8_K, which is not supported"),
        ({"architecture": "mamba"}, "the architecture 'mamba' is not supported"),
        ({"llama.block_count": "two"}, "llama.block_count is 'two'"),
        ({"llama.embedding_length": 128}, "has the shape"),
        ({"llama.expert_count": 8}, "expert_used_count is missing"),
        ({"llama.rope.scaling.type": "cubic"}, "RoPE scaling 'cubic'"),
        ({"tokenizer.ggml.pre": "saxon"}, "pre-tokenizer 'saxon'"),
        ({"tokenizer.ggml.model": "rwkv"}, "tokenizer 'rwkv'"),
        ({"general.type": "mmproj"}, "is an image tower"),
        ({"general.type": "adapter"}, "is an adapter"),
    ],
)
def test_what_is_not_supported_is_named(tmp_path, changes, cause):
    with pytest.raises(SourceError, match=cause):
        lowered(write_blocky(tmp_path / "m.gguf", **changes), quant=None)


def test_a_git_lfs_pointer_and_a_missing_file_are_named(tmp_path):
    (path := tmp_path / "m.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(SourceError, match="Git LFS pointer"):
        open_source(path)
    with pytest.raises(SourceError, match="there is no file"):
        open_source(tmp_path / "other.gguf")


@pytest.mark.parametrize("is_older", [False, True])
def test_mllama_reads_as_ollama_stores_it(tmp_path, is_older):
    source = write_vision(tmp_path / "source", "mllama", OLLAMA_TOKENS)
    path, mmproj = write_ollama(source, tmp_path, is_older)
    found, expected = constants_of(path, mmproj=mmproj), constants_of(source)
    assert found.keys() == expected.keys()
    assert all(np.allclose(found[name], expected[name], atol=1e-5) for name in expected)
