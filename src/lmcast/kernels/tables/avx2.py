"""AVX2 with FMA and F16C: Intel since Haswell, AMD since Zen. AVX-VNNI: since Alder Lake."""

from dataclasses import replace

from lmcast.kernels.tables.dot import PairDot, QuadDot
from lmcast.kernels.tables.table import Table, Tile


def intrinsics(*beyond_avx2: str) -> tuple[str, ...]:
    """Parsing all of immintrin.h takes longer than most kernels do, so Clang gets only parts."""
    parts = ("smm", "avx", "avx2", "f16c", "fma", *beyond_avx2)
    return (
        "#ifdef __clang__",
        "#define __IMMINTRIN_H",
        *(f"#include <{part}intrin.h>" for part in parts),
        "#else",
        "#include <immintrin.h>",
        "#endif",
    )


AVX2 = Table(
    name="avx2",
    lanes=8,
    registers=16,
    dot=PairDot(),
    # 8 sums, 2 weights, an activation and a product leave 4 registers for unpacking.
    integer_tile=Tile(rows=4, panels=1),
    # 12 sums, 2 weights and an activation.
    float_tile=Tile(rows=6, panels=1),
    # On Zen 3, two read a seventh faster than one, and four no faster than two.
    streams=2,
    machine="x86_64",
    features=("avx2", "fma", "f16c"),
    prelude=intrinsics(),
    vector_constraint="x",
    instructions={
        "fma_f32x8": "_mm256_fmadd_ps({0}, {1}, {2})",
        "maximum_f32x8": "_mm256_max_ps({0}, {1})",
        "minimum_f32x8": "_mm256_min_ps({0}, {1})",
        "from_f16_f32x8": "_mm256_cvtph_ps((__m128i){0})",
        "to_f16_u16x8": "_mm256_cvtps_ph({0}, _MM_FROUND_TO_NEAREST_INT)",
        "look_up_u32x8": "_mm256_shuffle_epi8(_mm256_broadcastsi128_si256("
        "_mm_setr_epi32({1}[0], {2}[0], {3}[0], {4}[0])), (__m256i){0})",
        "pair_products_i16x16": "_mm256_maddubs_epi16((__m256i){0}, (__m256i){1})",
        "pair_sums_i32x8": "_mm256_madd_epi16((__m256i){0}, (__m256i){1})",
    },
)

AVX_VNNI = replace(
    AVX2,
    name="avx-vnni",
    dot=QuadDot(),
    # Two ports with a latency of five need ten sums. The float sums are in memory.
    integer_tile=Tile(rows=6, panels=1),
    features=(*AVX2.features, "avxvnni"),
    prelude=intrinsics("avxvnni"),
    instructions={
        **{name: text for name, text in AVX2.instructions.items() if "pair" not in name},
        "quad_sums_i32x8": "_mm256_dpbusd_avx_epi32((__m256i){0}, (__m256i){1}, (__m256i){2})",
    },
)
