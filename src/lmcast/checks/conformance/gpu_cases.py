"""The cases of the ops that only a GPU is offered: experts, more kinds of attention, and scans."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from lmcast.checks.conformance.case import Case, LeafFactory, Step
from lmcast.checks.conformance.matrix_cases import named_format, random_matrix
from lmcast.checks.conformance.state_cases import SEQUENCES
from lmcast.formats import F16, F32, I8, I32, Paged, Plain
from lmcast.ir import activations, attention, experts, ops
from lmcast.ir.greedy import Greedy
from lmcast.ir.hadamard import Hadamard
from lmcast.ir.leaves import BlockTable, State
from lmcast.ir.paged import BLOCK_SIZE
from lmcast.ir.recurrent import NO_DRAFTS, Column, RecurrentConvolve, Scan
from lmcast.ir.samples import faint, outlying
from lmcast.ir.tensor import Tensor, Type

_STEPS = Step.of(1), Step.of(5), Step.of(70), Step.of(9, faint)
_WITH_OUTLIERS = *_STEPS, Step.of(19, outlying)

# The two sequences start anew, go on in another block, and have draft tokens in all or some rows.
# Each table's rows are a slot's block to read, its block to write and its first draft.
_RECURRENT_STEPS = tuple(
    Step(runs, 1, given={"recurrent": np.array(table, np.int32)})
    for runs, table in (
        ([(0, range(37)), (1, range(2))], [[2, 0, NO_DRAFTS], [1, 1, NO_DRAFTS]]),
        ([(1, range(2, 3)), (0, range(37, 38))], [[0, 2, NO_DRAFTS], [1, 1, NO_DRAFTS]]),
        ([(0, range(38, 43)), (1, range(3, 6))], [[2, 2, 40], [1, 3, 3]]),
        ([(0, range(40, 42)), (1, range(3, 9))], [[2, 2, NO_DRAFTS], [1, 1, NO_DRAFTS]]),
        ([(1, range(37, 39)), (0, range(1))], [[2, 2, NO_DRAFTS], [0, 1, NO_DRAFTS]]),
    )
)


def gpu_cases(make: LeafFactory) -> Iterator[Case]:
    """Yield the cases, with those of one kind of op together."""
    yield from _row_cases(make)
    yield from _stack_cases(make)
    yield from _attention_cases(make)
    yield from _recurrent_cases(make)


def _row_cases(make: LeafFactory) -> Iterator[Case]:
    for op in (experts.Sigmoid(), activations.Softplus(), activations.SquaredRelu(), Hadamard()):
        yield Case({"plain": op(make.rows(131)), "view": op(make.view(19))}, _WITH_OUTLIERS)
    yield Case({"view": activations.Exp()(make.view(131))}, _STEPS)
    for norm in (experts.Normalise(1e-20), experts.Softmax()):
        yield Case({"4": norm(make.view(4)), "300": norm(make.rows(300))}, _WITH_OUTLIERS)
    ends = (make.constant(values=np.full(24, end)) for end in (-1, 1))
    routes = {
        "few": experts.Route(2)(make.view(5)),
        "many": experts.Route(10)(make.rows(512)),
        "groups": experts.Route(6, 8, 3)(make.rows(64)),
        "ties": experts.Route(9, 4, 2)(ops.Clamp()(make.rows(24), *ends)),
    }
    yield Case(routes, _WITH_OUTLIERS)
    picks = {"view": make.view(19), "vector": make.constant(19)}
    yield Case({name: experts.Pick()(x, make.column("", 3)) for name, x in picks.items()}, _STEPS)
    yield Case({"padded": experts.Combine(45)(make.rows(3 * 64), make.view(3))}, _STEPS)
    yield Case({"views": attention.JoinHeads(5)(make.view(3, 7), make.view(3, 4))}, _STEPS)
    yield Case({"view": attention.ScaleByPosition(0.1, 50)(make.view(19), make.column())}, _STEPS)
    ends = (make.constant(values=np.full(300, end)) for end in (-1, 1))
    tokens = {
        "ties": Greedy((0, 3))(ops.Clamp()(make.rows(300), *ends)),
        "real vocabulary": Greedy()(make.rows(262_144)),
    }
    yield Case(tokens, (Step.of(1), Step.of(5, outlying)))


def _stack_cases(make: LeafFactory) -> Iterator[Case]:
    """Yield the cases of experts' matmuls, and then those of heads' matmuls."""
    rows, chosen = cache(make.rows), make.column("", 3)

    def product(name: str, depth: int, slots: int = 1, count: int = 5, first: int = 0) -> Tensor:
        matrix = random_matrix(make, named_format(name), count * 96, depth)
        return experts.ExpertMatmul(count, 5, first)(rows(slots * depth), matrix, chosen)

    def variants(*names: str) -> dict[str, Tensor]:
        return {
            **{name: product(name, 75) for name in names},
            "an input for each slot": product(names[-1], 64, slots=3),
            "some of the experts": product(names[-1], 64, count=2, first=2),
        }

    matrix = random_matrix(make, F16, 5 * 96, 75)
    biased = experts.ExpertMatmul(5, 5)(rows(75), matrix, chosen, make.constant(5 * 96))
    gated = ops.Mul()(ops.Silu()(biased), product("int4", 75))
    many = (*_WITH_OUTLIERS, Step.of(300))
    yield Case(variants("f32", "mxfp4", "nl4k") | {"biased and gated": gated}, many)
    rounding = {f"{name} rounding": op for name, op in variants("mxfp4", "int6g16k").items()}
    yield Case(rounding, many, int8_activations=True)

    def by_head(name: str) -> Tensor:
        return experts.HeadMatmul(3)(rows(3 * 64), random_matrix(make, named_format(name), 96, 64))

    yield Case({"bf16": by_head("bf16"), "int8 rounding": by_head("int8")}, _STEPS, True)


def _attention_cases(make: LeafFactory) -> Iterator[Case]:
    addresses = make.positions, make.slots

    def with_sinks(element: Plain, window: int | None, *firsts: Tensor) -> Tensor:
        table = make.table(BLOCK_SIZE, 6, window)
        caches = (make.written(make.rows(2, 24), Paged(element, k), table) for k in (True, False))
        op = attention.SinkAttention(0.2, window)
        return op(make.constant(6), make.rows(6, 24), *caches, *firsts, *addresses, table)

    def latent(element: Plain, heads: int, size: int, value_size: int) -> Tensor:
        table = make.table(BLOCK_SIZE, 6)
        cache = make.written(make.rows(1, size), Paged(element, True), table)
        op = attention.LatentAttention(size**-0.5, None, value_size)
        return op(make.rows(heads, size), cache, cache, *addresses, table)

    sinks = {"window": with_sinks(F16, 37), "firsts": with_sinks(F32, None, make.column())}
    yield Case(sinks, SEQUENCES)
    whole = with_sinks(F16, None, make.column())
    yield Case({"firsts": attention.PartialSinkAttention(0.2)(*whole.inputs)}, SEQUENCES)
    yield Case({"int8": latent(I8, 3, 58, 38), "real": latent(F16, 20, 576, 512)}, SEQUENCES)


def _recurrent_cases(make: LeafFactory) -> Iterator[Case]:
    table = BlockTable("recurrent", Type((2, len(Column)), I32), "recurrent", 4, 1)()
    addresses = make.positions, make.slots, table

    def state(*shape: int) -> Tensor:
        return State(f"state{shape}", Type((4, *shape), Paged(F32)))()

    def convolved(x: Tensor, taps: int) -> Tensor:
        vectors = (make.constant(x.width) for _ in range(taps))
        return RecurrentConvolve()(state(1, taps - 1, x.width), x, *vectors, *addresses)

    def scan(is_delta: bool, key_heads: int, key_size: int, heads: int, size: int) -> Tensor:
        # Long keys, or gates past 1, would make the state overflow.
        keys = ops.Scale(0.4 * key_size**-0.5)(make.rows(key_heads, key_size))
        gates = (experts.Sigmoid()(make.rows(heads)) for _ in range(2))
        rows = make.view(key_heads, key_size), keys, make.view(heads, size)
        return Scan(is_delta)(state(heads, key_size, size), *rows, *gates, *addresses)

    convolutions = {"view": convolved(make.view(19), 2), "wide": convolved(make.rows(300), 4)}
    yield Case(convolutions | {"activated": ops.Silu()(convolutions["wide"])}, _RECURRENT_STEPS)
    scans = {
        "delta": scan(True, 2, 21, 6, 14),
        "mamba": scan(False, 1, 7, 3, 5),
        "real heads": scan(True, 1, 128, 2, 128),
    }
    yield Case(scans, _RECURRENT_STEPS)
