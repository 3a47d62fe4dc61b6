"""AVX-512: Skylake servers without VNNI; Cascade Lake, Zen 4 and later with it."""

from dataclasses import replace

from lmcast.kernels.tables.avx2 import AVX2, intrinsics
from lmcast.kernels.tables.dot import PairDot, QuadDot
from lmcast.kernels.tables.table import Table, Tile

_SHARED = {
    "fma_f32x16": "_mm512_fmadd_ps({0}, {1}, {2})",
    "maximum_f32x16": "_mm512_max_ps({0}, {1})",
    "minimum_f32x16": "_mm512_min_ps({0}, {1})",
    "from_f16_f32x16": "_mm512_cvtph_ps((__m256i){0})",
    "to_f16_u16x16": "_mm512_cvtps_ph({0}, _MM_FROUND_TO_NEAREST_INT)",
    "look_up_u32x16": "_mm512_shuffle_epi8("
    "_mm512_set4_epi32({4}[0], {3}[0], {2}[0], {1}[0]), (__m512i){0})",
}

AVX512 = Table(
    name="avx512",
    lanes=16,
    registers=32,
    dot=PairDot(),
    # 12 integer and 12 float sums. Each step loads 8 vectors for 12 products.
    integer_tile=Tile(rows=6, panels=2),
    # 24 sums, 2 weights and an activation.
    float_tile=Tile(rows=12, panels=2),
    machine="x86_64",
    features=(*AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl"),
    prelude=intrinsics("avx512f", "avx512bw"),
    vector_constraint="v",
    instructions={
        **_SHARED,
        "pair_products_i16x32": "_mm512_maddubs_epi16((__m512i){0}, (__m512i){1})",
        "pair_sums_i32x16": "_mm512_madd_epi16((__m512i){0}, (__m512i){1})",
    },
)

AVX512_VNNI = replace(
    AVX512,
    name="avx512-vnni",
    dot=QuadDot(),
    # 16 integer sums, with the float sums in memory. A batch of eight is one tile.
    integer_tile=Tile(rows=8, panels=2),
    features=(*AVX512.features, "avx512vnni"),
    prelude=intrinsics("avx512f", "avx512bw", "avx512vnni"),
    instructions={
        **_SHARED,
        "quad_sums_i32x16": "_mm512_dpbusd_epi32((__m512i){0}, (__m512i){1}, (__m512i){2})",
    },
)
