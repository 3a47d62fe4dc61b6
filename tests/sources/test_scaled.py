"""Reading FP8, `compressed-tensors`, ModelOpt and MLX checkpoints, which these tests pack."""

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import lmcast
from lmcast import SourceError
from lmcast.families import named_tensors, read_config
from lmcast.families.opening import open_source
from tests.checkpoints import editing_json, random_ids, relative_error, write_llama
from tests.families import write_family
from tests.graphs import interpreted_logits, lowered
from tests.sources.test_packed import words

RANDOM = np.random.default_rng(0)
FOUR_BIT_FLOATS = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype("f4")
COMPRESSED = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [48, 48]}


def as_fp8(values):
    return torch.tensor(values).to(torch.float8_e4m3fn)


def scales_for(shape, block, size):
    """Return random scales for blocks of a matrix, and the scale of each weight."""
    grid = RANDOM.uniform(0.5, 1, -(-np.array(shape) // block)).astype("f4") * np.float32(size)
    return grid, grid.repeat(block[0], 0).repeat(block[1], 1)[: shape[0], : shape[1]]


def fp8(name, block):
    def pack(shape):
        codes = as_fp8(RANDOM.normal(0, 50, shape))
        grid, scales = scales_for(shape, [side or shape[i] for i, side in enumerate(block)], 0.003)
        parts = {"weight": codes, name: grid if any(block) else grid[0, 0], "input_scale": 3.0}
        return parts, codes.float().numpy() * scales

    return pack


def integers(bits, group, is_packed=True, has_zeros=False, is_ordered=False):
    def pack(shape):
        half, (count, width) = 1 << bits - 1, shape
        groups = np.arange(width) // (group or width)
        groups = np.random.default_rng(width).permutation(groups) if is_ordered else groups
        levels, scales = (
            RANDOM.integers(-half, half, shape),
            scales_for(shape, (1, group or width), 0.2 / half)[0],
        )
        zeros = RANDOM.integers(-2, 2, scales.shape) * has_zeros
        parts = {"weight_scale": scales} | ({"weight_g_idx": groups} if is_ordered else {})
        if is_packed:
            parts |= {"weight_packed": words(levels + half, bits), "weight_shape": [count, width]}
        else:
            parts["weight"] = levels.astype(np.int8)
        if has_zeros:
            stored = words(zeros.T + half, bits).T if is_packed else zeros.astype(np.int8)
            parts["weight_zero_point"] = stored
        return parts, ((levels - zeros[:, groups]) * scales[:, groups]).astype("f4")

    return pack


def four_bit_floats(name, whole=None):
    def pack(shape):
        codes = RANDOM.integers(16, size=shape, dtype=np.uint8)
        parts = {name: codes[:, ::2] | codes[:, 1::2] << 4}
        if whole:
            parts["weight_scale"] = as_fp8(scales_for(shape, (1, 16), 16)[0])
            parts[whole] = 256.0 if "global" in whole else 1 / 256
            scales = parts["weight_scale"].float().numpy().repeat(16, 1) / 256
        else:
            exponents = RANDOM.integers(121, 124, (shape[0], shape[1] // 32), np.uint8)
            parts["weight_scale"], scales = exponents, np.exp2(exponents - 127.0).repeat(32, 1)
        return parts, (FOUR_BIT_FLOATS[codes] * scales).astype("f4")

    return pack


def mlx(bits):
    def pack(shape):
        codes, grid = RANDOM.integers(1 << bits, size=shape), (shape[0], shape[1] // 32)
        scales = RANDOM.uniform(0.2, 0.4, grid).astype("f2") / (1 << bits)
        biases = RANDOM.uniform(-0.2, -0.1, grid).astype("f2")
        parts = {"weight": words(codes, bits).view(np.uint32), "scales": scales, "biases": biases}
        return parts, codes.astype("f4") * scales.repeat(32, 1) + biases.repeat(32, 1)

    return pack


def write_scaled(folder, settings, pack, key="quantization_config"):
    """Write a checkpoint whose projections `pack` makes, and return their values by name."""
    if not folder.exists():
        write_llama(
            folder, hidden_size=64, intermediate_size=96, num_attention_heads=4, head_dim=16
        )
    with editing_json(folder / "config.json") as config:
        config[key] = settings
    tensors, values = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        parts, values[name] = pack(tuple(tensors.pop(name).shape))
        for part, x in parts.items():
            x = np.array(x, order="C") if isinstance(x, np.ndarray | np.generic) else x
            tensors[name.removesuffix("weight") + part] = torch.as_tensor(x)
    save_file(tensors, folder / "model.safetensors")
    return values


@pytest.mark.parametrize(
    ("settings", "pack", "format"),
    [
        (BLOCKS, fp8("weight_scale_inv", (48, 48)), "f16"),
        ({"quant_method": "fp8"}, fp8("weight_scale", (0, 0)), "f16"),
        ({"quant_method": "fbgemm_fp8"}, fp8("weight_scale", (1, 0)), "f16"),
        (COMPRESSED, fp8("weight_scale", (1, 0)), "f16"),
        (COMPRESSED, integers(4, 32), "int4g32-f32"),
        (COMPRESSED, integers(3, 16, has_zeros=True, is_ordered=True), "int3g16z-f32"),
        (COMPRESSED, integers(8, 0, is_packed=False), "int8g128-f32"),
        (COMPRESSED, integers(8, 32, is_packed=False, has_zeros=True), "int8g32z-f32"),
        (COMPRESSED, four_bit_floats("weight_packed"), "mxfp4"),
        (COMPRESSED, four_bit_floats("weight_packed", "weight_global_scale"), "fp4g16-f32"),
        ({"quant_method": "modelopt"}, four_bit_floats("weight", "weight_scale_2"), "fp4g16-f32"),
    ],
)
def test_scaled_matrices_have_their_values(tmp_path, settings, pack, format):
    expected = write_scaled(tmp_path / "m", settings, pack)
    tensors = open_source(tmp_path / "m").tensors
    assert not [name for name in tensors if not name.endswith(".weight")]
    for name, values in expected.items():
        assert tensors[name].kept_format.name == format
        assert np.allclose(tensors[name].read(), values, rtol=1e-6, atol=1e-7)
        assert np.array_equal(tensors[name].read(slice(9, 31)), tensors[name].read()[9:31])


def test_fp8_is_widened_with_a_warning_of_the_cost_and_is_exact_in_f32(tmp_path):
    write_scaled(source := tmp_path / "m", BLOCKS, fp8("weight_scale_inv", (48, 48)))
    with pytest.warns(match=r"no kernel reads FP8, so .* widened from 6\d.\d kB to 12\d kB"):
        bundle = lmcast.compile(source, tmp_path / "bundle", batch=1, kv="f32")
    expected = interpreted_logits(lowered(source), ids := random_ids(20))
    assert relative_error(lmcast.load(bundle).logits(ids), expected) < 1e-3


def test_a_stack_of_experts_in_fp8_has_blocks_of_its_own_for_each_expert(tmp_path):
    write_family(tmp_path, "qwen3-moe")
    checkpoint = open_source(tmp_path)
    name, stack = next(
        (n, t)
        for n, t in named_tensors(checkpoint, read_config(checkpoint)).items()
        if "experts.down" in n
    )
    count, *shape = stack.shape
    parts, values = zip(*(fp8("scale", (48, 48))(shape) for _ in range(count)), strict=True)
    stored = {
        name.removesuffix(".weight"): torch.stack([part["weight"] for part in parts]),
        name.replace(".weight", "_scale_inv"): torch.tensor(np.stack([p["scale"] for p in parts])),
    }
    save_file(stored, tmp_path / "model.safetensors")
    with editing_json(tmp_path / "config.json") as config:
        config["quantization_config"] = BLOCKS
    (found,) = open_source(tmp_path).tensors.values()
    assert np.array_equal(found.read(), np.stack(values))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "fp8"}, "parts of a quantised matrix do not suit each other"),
        (COMPRESSED | {"format": "marlin-24"}, "format is 'marlin-24'"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-bitmask"}}, "stored sparse"),
        (COMPRESSED | {"transform_config": {"config_groups": {"u": {}}}}, "under a rotation"),
    ],
)
def test_what_cannot_be_read_rightly_is_named(tmp_path, settings, cause):
    write_scaled(tmp_path / "m", settings, fp8("weight_scale", (13, 13)))
    with pytest.raises(SourceError, match=cause):
        open_source(tmp_path / "m").open_tensors()


def test_codes_without_their_scales_are_never_taken_for_values(tmp_path):
    write_scaled(tmp_path / "m", BLOCKS, fp8("unknown_scale", (48, 48)))
    with pytest.raises(SourceError, match="in codes, but no scales"):
        open_source(tmp_path / "m").open_tensors()


@pytest.mark.parametrize("bits", [3, 4, 6, 8])
def test_mlxs_matrices_keep_their_values(tmp_path, bits):
    settings = {"bits": bits, "group_size": 32}
    expected = write_scaled(tmp_path / "m", settings, mlx(bits), "quantization")
    tensors = open_source(tmp_path / "m").tensors
    for name, values in expected.items():
        assert tensors[name].format.name == f"int{bits}g32m"
        assert np.array_equal(tensors[name].read(), values)


def test_what_mlx_stores_in_another_way_is_named_as_mlxs(tmp_path):
    settings = {"bits": 4, "group_size": 32}
    write_scaled(tmp_path / "a", settings | {"mode": "nvfp4"}, mlx(4), "quantization")
    write_scaled(write_family(tmp_path / "b", "lfm2"), settings, lambda s: ({}, 0), "quantization")
    for name, cause in (("a", "the mode 'nvfp4'"), ("b", "experts or convolutions")):
        with pytest.raises(SourceError, match=f"MLX has quantised .*{cause}"):
            open_source(tmp_path / name).open_tensors()
