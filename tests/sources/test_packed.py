"""Reading GPTQ and AWQ checkpoints, which these tests pack one code at a time."""

import re
import subprocess
import sys

import numpy as np
import pytest

import lmcast
from lmcast import SourceError
from lmcast.checks.origin import Sought
from lmcast.checks.verify import verify
from lmcast.families.opening import open_source
from lmcast.runtime.runner import Runner
from tests.checkpoints import editing_json, editing_tensors, write_llama


def words(codes, bits):
    """Pack each row of codes into 32-bit words, as one little-endian stream."""
    numbers = (sum(int(code) << bits * i for i, code in enumerate(row)) for row in codes)
    data = b"".join(n.to_bytes(codes.shape[1] * bits // 8, "little") for n in numbers)
    return np.frombuffer(data, np.int32).reshape(len(codes), -1)


def write_packed(folder, **settings):
    """Write a checkpoint with random packed matrices, and return their values by name."""
    write_llama(folder, hidden_size=64, intermediate_size=96, num_attention_heads=4, head_dim=16)
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] = settings
    random, values = np.random.default_rng(0), {}
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            module, (count, width) = name.removesuffix(".weight"), tensors.pop(name).shape
            rules = settings.get("dynamic", {}).items()
            own = settings | next((x for p, x in rules if re.match(p.lstrip("+:"), module)), {})
            bits, groups = own["bits"], np.arange(width) // (own["group_size"] % 1000)
            if settings.get("desc_act"):
                groups = np.random.default_rng(width).permutation(groups)
            codes = random.integers(1 << bits, size=(width, count))
            zeros = random.integers(-1, 2, size=(groups.max() + 1, count)) * (
                not settings.get("sym")
            )
            zeros += 1 << bits - 1
            scales = (random.uniform(0.2, 0.5, zeros.shape) / 2**bits).astype(np.float16)
            values[name] = ((codes - zeros[groups]) * scales[groups].astype(np.float32)).T
            if settings["quant_method"] == "awq":
                order = (np.arange(0, count, 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
                parts = {"qweight": words(codes[:, order], 4), "qzeros": words(zeros[:, order], 4)}
            else:
                lowered = zeros - ("checkpoint_format" not in settings)
                parts = {"qweight": words(codes.T, bits).T.copy(), "qzeros": words(lowered, bits)}
                parts |= {"g_idx": groups.astype(np.int32), "bias": np.zeros(count, np.float16)}
            tensors |= {f"{module}.{part}": x for part, x in (parts | {"scales": scales}).items()}
    return values


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


@pytest.mark.parametrize(
    ("settings", "format"),
    [
        (GPTQ | {"sym": True}, "int4g32"),
        (GPTQ | {"desc_act": True, "group_size": 16}, "int4g16z"),
        (GPTQ | {"bits": 3, "checkpoint_format": "gptq_v2"}, "int3g32z"),
        (GPTQ | {"bits": 8, "group_size": -1}, "int8g128z"),
        (GPTQ | {"bits": 2}, "int2g32z"),
        ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, "int4g32z"),
    ],
)
def test_packed_matrices_keep_their_exact_values(tmp_path, settings, format):
    expected = write_packed(tmp_path, **settings)
    tensors = open_source(tmp_path).tensors
    for name, values in expected.items():
        assert tensors[name].format.name == format
        assert np.array_equal(tensors[name].read(), values)
        assert np.array_equal(tensors[name].read(slice(9, 31)), values[9:31])


def test_gptqs_dynamic_settings_give_some_matrices_other_bits_and_groups(tmp_path):
    dynamic = {r"+:.*\.1\.mlp\.down": {"bits": 8}, r".*\.q_proj": {"bits": 2, "group_size": 16}}
    expected = write_packed(tmp_path, **GPTQ, dynamic=dynamic | {"-:lm_head": {}})
    tensors = open_source(tmp_path).tensors
    assert {tensors[name].format.name for name in expected} == {"int4g32z", "int8g32z", "int2g16z"}
    assert all(np.array_equal(tensors[name].read(), expected[name]) for name in expected)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [GPTQ | {"quant_method": "awq"}, GPTQ | {"desc_act": True}])
def test_a_genai_folder_that_its_builder_made_from_them_keeps_their_values(tmp_path, settings):
    expected = write_packed(tmp_path / "source", **settings)
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
    subprocess.run([*builder, "-i", "source", "-o", "genai"], cwd=tmp_path, check=True)
    tensors = open_source(tmp_path / "genai").tensors
    assert all(np.array_equal(tensors[name].read(), expected[name]) for name in expected)


def test_matrices_in_activation_order_run_without_being_quantised_again(tmp_path):
    write_packed(tmp_path / "source", **GPTQ, desc_act=True)
    runner = Runner(lmcast.compile(tmp_path / "source", tmp_path / "bundle", batch=1))
    assert runner.manifest.matrix_formats.keys() == {"f32", "int4g32z"}
    assert verify(runner, "Some text to run. " * 4, Sought(), None).kl < 1e-3


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"bits": 8}, "do not suit gptq with 8 bits"),
        ({"group_size": 64}, "in groups of 64"),
        ({"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ({"quant_method": "bitsandbytes"}, "the method 'bitsandbytes' is not supported"),
    ],
)
def test_settings_that_do_not_suit_the_tensors_are_named(tmp_path, changes, cause):
    write_packed(tmp_path, **GPTQ)
    with editing_json(tmp_path / "config.json") as config:
        config["quantization_config"] |= changes
    with pytest.raises(SourceError, match=cause):
        open_source(tmp_path).open_tensors()
