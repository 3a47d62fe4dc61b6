"""Compares each tiler with its processor in `transformers`, at the real models' settings."""

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.mllama import image_processing_pil_mllama as mllama
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from lmcast.images import read_tiler
from tests.vision import Idefics3ImageProcessorPil, lfm2_processor, random_image

EDGES = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
LFM2 = {"max_tiles": 10, "min_image_tokens": 64, "max_image_tokens": 256, "tile_size": 512}
GEMMA = {"pooling_kernel_size": 3, "position_embedding_size": 10240, "opening": "", "closing": ""}
QWEN = {"min_pixels": 1 << 16, "max_pixels": 1 << 24, "merge_size": 2, "temporal_patch_size": 2}
TILERS = {
    kind: read_tiler({"kind": kind, "patch_size": 16, **fields})
    for kind, fields in {
        "idefics3": {"scale_factor": 4, **EDGES},
        "lfm2": {"downsample_factor": 2, "position_grid": 16, **LFM2},
        "gemma4": GEMMA,
        "gemma3": {
            "patch_size": 14,
            "tile_size": 896,
            "pooling_size": 4,
            "opening": "",
            "closing": "",
        },
        "qwen3_vl": {"position_grid": 48, **QWEN},
        "mllama": {"patch_size": 14, "tile_size": 560, "max_image_tiles": 4},
    }.items()
}
SIDES = st.integers(16, 4000)


@given(SIDES, SIDES)
@example(1280, 748)
@example(2000, 10)
@example(1, 1)
def test_sizes_are_those_that_the_processors_choose(width, height):
    layouts = {kind: tiler.layout((width, height)) for kind, tiler in TILERS.items()}
    assert layouts["gemma4"].tile[::-1] == get_aspect_ratio_preserving_size(
        height, width, 16, 2520, 3
    )

    canvas = mllama.get_optimal_tiled_canvas(height, width, 4, 560)
    assert layouts["mllama"].grid == (canvas[1] // 560, canvas[0] // 560)
    fitted = mllama.get_image_size_fit_to_canvas(height, width, *canvas, 560)
    assert layouts["mllama"].sizes == (fitted[::-1],)

    _, rows, columns, *whole = lfm2_processor(LFM2 | {"encoder_patch_size": 16})(height, width)
    assert layouts["lfm2"].grid == (columns, rows)
    if np.prod(whole) <= 1024 * 16**2:  # past which transformers fails
        assert (layouts["lfm2"].thumbnail or layouts["lfm2"].tile) == tuple(whole[::-1])


@pytest.mark.parametrize("tokens", [256, 2048, 16_384, 20_000])
@given(st.integers(1, 12_000), st.integers(1, 12_000))
@example(1920, 1080)
@example(2000, 10)
@example(1, 1)
@example(47, 49)
def test_qwens_sizes_are_the_processors_with_the_towers_limit(tokens, width, height):
    assume(max(width, height) <= 200 * min(width, height))  # past which transformers refuses
    tiler = TILERS["qwen3_vl"].with_tower_tokens(tokens)
    expected = smart_resize(height, width, 32, 1 << 16, min(1 << 24, tokens * 32**2))
    layout = tiler.layout((width, height))
    assert (layout.tile[::-1], layout.columns) == (expected, expected[1] // 32)


@pytest.mark.parametrize("size", [(1800, 1200), (333, 1001), (2000, 10), (1, 1)])
def test_smolvlms_pixels_are_the_processors(size):
    image, tiler = random_image(*size), TILERS["idefics3"]
    expected = Idefics3ImageProcessorPil(**EDGES)([[image]])["pixel_values"][0]
    found = np.stack(list(tiler.tiles(image, tiler.layout(size))))
    assert np.abs(found.transpose(0, 3, 1, 2) - expected).max() < 1e-6


def test_mllama_makes_1280_by_748_two_by_two_tiles_of_560():
    assert str(TILERS["mllama"].layout((1280, 748))).startswith("2 × 2 tiles of 560 × 560")


@pytest.mark.parametrize("kind", TILERS)
@settings(max_examples=30)
@given(st.integers(1, 30_000), st.integers(1, 30_000))
@example(30_000, 1)
@example(1, 1)
def test_every_layout_fits_the_tower_and_coarser_ones_take_no_more(kind, width, height):
    tiler = TILERS[kind]
    for layout in tiler.layouts((width, height)):
        for size in (layout.tile, layout.thumbnail or layout.tile):
            assert 0 < np.prod(size) // tiler.patch_size**2 <= tiler.capacity[0]
    assert tiler.layout((width, height), 1).tokens <= tiler.layout((width, height)).tokens
