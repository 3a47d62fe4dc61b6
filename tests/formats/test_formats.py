import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmcast.formats import BF16, F16, Q8, Grouped
from lmcast.formats.panels import Panels

FORMATS = [Grouped(bits, group) for bits in (4, 6, 8) for group in (32, 64, 128)]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
@pytest.mark.parametrize("width", [7, 576, 960, 4304])
def test_a_width_that_the_group_does_not_divide_is_quantised_all_the_same(format, width):
    values = normal(5, width)
    error = format.round(values) - values
    assert error.shape == values.shape
    assert 0 < error.std() < 2.0 / 2**format.bits


def test_the_scale_search_beats_scaling_by_the_largest_weight():
    groups = normal(2000, 32)
    largest = np.take_along_axis(groups, np.abs(groups).argmax(axis=1)[:, None], axis=1)
    plain = np.clip(np.rint(groups / (largest / -8)), -8, 7) * (largest / -8)
    searched = Grouped(4, 32).round(groups)
    assert np.square(searched - groups).sum() < 0.93 * np.square(plain - groups).sum()


@pytest.mark.parametrize("format", FORMATS[::3], ids=lambda format: format.name)
@pytest.mark.parametrize("value", [0.0, 1e-45, 1e-39, -1e-20, 1e-9])
def test_groups_of_zeros_and_subnormals_have_finite_scales(format, value):
    values = np.full((2, 64), value, np.float32)
    with np.errstate(divide="raise", invalid="raise", over="raise"):
        codes, scales = format.encode(values)
    assert np.isfinite(scales).all()
    assert np.abs(format.decode(codes, scales, 64) - values).max() <= np.float32(abs(value))


@given(st.sampled_from([*FORMATS, F16, BF16]), st.integers(1, 100), st.integers(1, 300))
def test_packed_bytes_have_the_planned_size_and_pack_slab_by_slab(format, outputs, depth):
    values, panels = normal(outputs, depth), Panels(format, depth)
    packed = panels.pack(values)
    assert len(packed) == panels.size(outputs)
    slabs = [panels.pack(values[start : start + 32]) for start in range(0, outputs, 32)]
    assert np.array_equal(np.concatenate(slabs), packed)


def test_int4_panels_lie_as_the_bundle_format_says():
    values = normal(16, 32)
    codes, scales = Grouped(4, 32).encode(values)
    packed = Panels(Grouped(4, 32), 32).pack(values)
    assert np.array_equal(packed[:32].view(np.float16), scales[:, 0])
    for output, k in np.ndindex(16, 32):
        byte = packed[32 + k // 8 * 64 + output * 4 + k % 4]
        assert byte >> (k // 4 % 2 * 4) & 15 == codes[output, 0, k]


@pytest.mark.parametrize("format", [F16, Grouped(4, 32)], ids=lambda format: format.name)
def test_a_weight_past_the_range_of_its_format_is_refused(format):
    with pytest.raises(OverflowError):
        Panels(format, 32).pack(np.full((1, 32), 1e8, np.float32))


def test_each_block_of_activations_has_its_own_scale():
    values = normal(3, 70)
    values[:, :32] *= 1e4
    values[1] = 0
    rounded = Q8.round(values)
    assert np.abs(rounded - values)[:, 32:].max() < np.abs(values[:, 32:]).max() / 250
    assert not rounded[1].any()
    assert np.array_equal(Q8.encode(rounded)["codes"], Q8.encode(values)["codes"])
