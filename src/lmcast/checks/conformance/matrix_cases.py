"""The cases of ops that read a matrix: in every format, and in the shapes of real models."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import numpy as np

from lmcast.checks.conformance.case import Case, LeafFactory, Step
from lmcast.formats import F16, F32, Array, Coded, Grouped, Stored, WeightFormat, weight_format
from lmcast.ir import ops
from lmcast.ir.samples import faint, outlying
from lmcast.ir.tensor import Tensor

# Says whether the device runs an op.
Declares = Callable[[Tensor], bool]
# Builds an op that reads a given matrix.
Use = Callable[[Tensor], Tensor]

# Between them, these formats have every kind of field, of code and of group.
_KINDS = (
    *("f32", "f16", "bf16", "int8", "int4", "int6g16k", "int5km", "int3g64z-f32"),
    *("nl4g128", "iq4g128"),
)

# These add each width of code, and the formats of `--size` and of the commonest GGUF files.
_SAMPLE = "int2g16km", "int3k", "nl4k", "int4km", "int5m", "int6g16k", "int7g64z", "int8k", "int4cz"

# What `--quant` gives by default, and a float format.
_USUAL = ("bf16", "int8", "int6", "int4")

# As [outputs, depth]. Each format is checked in the first of these that the device declares.
_SHAPES = (64, 1280), (256, 4096), (75, 301), (32, 64)

# The down projections of an 8B and a 70B model, an up projection, and a head for 256K tokens.
_REAL_SHAPES = (32, 14336), (32, 28672), (4352, 256), (262_144, 32)

# This many formats are compiled together.
_BATCH = 32

_STEPS = Step.of(1), Step.of(19), Step.of(3, outlying)
_FORMAT_STEPS = Step.of(1), Step.of(67), Step.of(3, outlying)
_MANY_ROW_STEPS = (
    *(Step.of(rows) for rows in (70, 3, 1, 8, 300)),
    Step.of(40, outlying),
    Step.of(9, faint),
)


def matrix_cases(
    make: LeafFactory, formats: Sequence[WeightFormat], declares: Declares
) -> Iterator[Case]:
    """Yield the cases of embedding lookups, then of adapters' products, and then of matmuls."""
    rows = cache(make.rows)

    def embed(table: Tensor) -> Tensor:
        return ops.Embed()(table, make.column())

    def multiply(matrix: Tensor) -> Tensor:
        return ops.Matmul()(rows(matrix.width), matrix)

    def adapt(matrix: Tensor) -> Tensor:
        op = ops.Adapt(2, matrix.dim(0) // 2 - 3)
        return op(make.view(matrix.width), matrix, make.column())

    def variants(use: Use, names: Sequence[str], *shapes: tuple[int, int]) -> dict[str, Tensor]:
        return {
            f"{format.name} {count}x{depth}": use(random_matrix(make, format, count, depth))
            for count, depth in shapes
            for format in map(make.format, names)
        }

    def every_format(use: Use, rounds: bool = False) -> Iterator[Case]:
        for start in range(0, len(formats), _BATCH):
            batch = {f.name + " rounding" * rounds: f for f in formats[start : start + _BATCH]}
            uses = {name: _first_declared(make, use, f, declares) for name, f in batch.items()}
            yield Case(uses, _FORMAT_STEPS, int8_activations=rounds)

    yield Case(variants(embed, _KINDS, (45, 300)), _MANY_ROW_STEPS[:5])
    yield Case(variants(embed, _USUAL, (32, 8192), _REAL_SHAPES[-1]), _STEPS[:2])
    yield from every_format(embed)

    yield Case(variants(adapt, ("f32", "f16"), (32, 37)), _MANY_ROW_STEPS)
    yield Case(variants(adapt, ("f16",), (128, 14336), (8192, 64)), _STEPS)

    gate, up = (
        multiply(random_matrix(make, make.format(name), 72, 64)) for name in ("int4", "int8")
    )
    gated = ops.Add()(ops.Mul()(ops.Silu()(gate), up), make.view(72))
    yield Case(variants(multiply, _KINDS, (75, 301)), _MANY_ROW_STEPS)
    yield Case({"gate": gate, "gated": gated}, _MANY_ROW_STEPS[:5])
    for shape in _REAL_SHAPES:
        yield Case(variants(multiply, _USUAL, shape), _STEPS)
    scaled = {
        f"{name} times {gain:g}": multiply(random_matrix(make, make.format(name), 32, 256, gain))
        for name in ("f16", "int8", "int4")
        for gain in (0.02, 3e4)  # int8's scales are subnormal, and then its weights are past 1,000
    }
    yield Case(scaled, _STEPS)
    # A bundle lets a device round activations by default, and may have a program for one row.
    rounding = variants(multiply, _USUAL[1:], (75, 301), (64, 4096))
    for title, steps in (
        ("prefill", _MANY_ROW_STEPS),
        ("decode", (Step.of(1), Step.of(1, outlying))),
    ):
        named = {f"{name} rounding in {title}": op for name, op in rounding.items()}
        yield Case(named, steps, int8_activations=True)
    yield from every_format(multiply)
    yield from every_format(multiply, rounds=True)


def sample_formats() -> list[WeightFormat]:
    """Return a few formats, for when the kernels of all would take too long to build."""
    return list(map(named_format, _SAMPLE))


def projected(make: LeafFactory, *heads: Tensor) -> list[Tensor]:
    """Return each result of attention multiplied by the same int8 matrix."""
    matrix = random_matrix(make, make.format("int8"), 64, heads[0].width)
    return [ops.Matmul()(x.reshape(x.width), matrix) for x in heads]


def named_format(name: str) -> WeightFormat:
    format = weight_format(name)
    assert format
    return format


def _first_declared(
    make: LeafFactory, use: Use, format: WeightFormat, declares: Declares
) -> Tensor:
    """Return an op on a matrix of this format, in the first shape that the device declares."""
    uses = [use(random_matrix(make, format, *shape)) for shape in _SHAPES]
    return next(filter(declares, uses), uses[0])


def random_matrix(
    make: LeafFactory, format: WeightFormat, count: int, depth: int, gain: float = 1
) -> Tensor:
    """Return a random matrix, whose values are drawn and encoded when they are first read."""
    is_per_channel = isinstance(format, Grouped) and format.per_channel
    if (format.scale if isinstance(format, Grouped) else format) != F16 and not is_per_channel:
        gain *= 2.0**-24  # a model has these formats where float16 would not do
    encoded = cache(partial(_encoded, format, count, depth, gain))

    def fetch(rows: slice) -> Array | Coded:
        part = encoded()[rows]
        return part if isinstance(part, Coded) else F32.encode(part)

    return make.stored(Stored((count, depth), fetch, format), format)


def _encoded(format: WeightFormat, count: int, depth: int, gain: float) -> Array | Coded:
    """Return weights of realistic magnitude, of which one in a thousand is twenty times larger."""
    random = np.random.default_rng([count, depth])
    values = random.standard_normal((count, depth), np.float32) * np.float32(0.02 * gain)
    values.ravel()[random.integers(values.size, size=values.size // 1000)] *= 20
    return format.encode(values)
