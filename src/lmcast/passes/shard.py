"""Makes one rank's graphs, for tensor parallelism.

The result of a matmul on whole rows is *column-parallel*: any range of its columns can be computed
alone, and so can that of the ops after it which keep heads or columns apart. A matmul on such a
tensor is *row-parallel*: each rank multiplies its own columns, and an all-reduce sums the results.
These two rules find attention, the feed-forward and the convolution of any family. All else is
computed whole, on every rank.

A layer's experts are divided whole among the ranks, and the sum of their results is row-parallel.

With more ranks than KV heads, a group of ranks shares each head and divides its cache's blocks,
which is context parallelism.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from typing import Any

import numpy as np

from lmcast.errors import UsageError
from lmcast.formats import Array, Grouped, Stored
from lmcast.formats.activations import BLOCK
from lmcast.ir import ops
from lmcast.ir.attention import PartialSinkAttention, SinkAttention
from lmcast.ir.entry_points import Entry
from lmcast.ir.experts import Combine, ExpertMatmul
from lmcast.ir.graph import Graph
from lmcast.ir.leaves import AdapterWeights, BlockTable, Constant, State, constant
from lmcast.ir.paged import (
    Attention,
    CacheWrite,
    Convolve,
    PartialAttention,
    StateOp,
    storage,
    writes_state,
)
from lmcast.ir.ranks import (
    AllReduce,
    GatherColumns,
    InRange,
    LocalAddresses,
    LocalAddressesOperands,
    MergeAttention,
)
from lmcast.ir.segment import name_of
from lmcast.ir.tensor import Op, Reshape, Tensor, Type, View, rule_for
from lmcast.passes.slices import columns_of, rows_of, unit_of


def shard(graphs: Mapping[Entry, Graph], rank: int, ranks: int) -> dict[Entry, Graph]:
    """Return the graphs that one rank runs. The tower is not sharded, and only rank 0 has it."""
    sharder = _Sharder(rank, ranks)
    return {
        entry: graph if entry == Entry.TOWER else sharder.graph(graph, entry == Entry.STEP)
        for entry, graph in graphs.items()
        if entry != Entry.TOWER or rank == 0
    }


def _share(total: int, parts: int, index: int, unit: int = 1) -> range:
    """Return one part of a range that is divided as evenly as whole units allow.

    The first parts get the units that are left over.
    """
    units, extra = divmod(-(-total // unit), parts)
    start, stop = (min(total, unit * (i * units + min(i, extra))) for i in (index, index + 1))
    return range(start, stop)


class _Sharder:
    """Builds one rank's version of each tensor: the whole, some columns, or a term of its sum."""

    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks, self._numbers = rank, ranks, count()
        self._column_parallel: set[Tensor] = set()
        self._row_parallel: set[Tensor] = set()
        self._weight_groups: dict[Tensor, int] = {}  # the group size of what multiplies each input
        # Each version of a tensor is built once, and then shared by all its readers.
        self._whole, self._part = cache(self._new_whole), cache(self._new_part)
        self._term = cache(self._new_term)
        self._once = cache(lambda op, *inputs: op(*inputs))

    def graph(self, graph: Graph, is_step: bool) -> Graph:
        """Return this rank's version of a graph. Of a step's outputs, only the logits are kept."""
        for tensor in graph.tensors:  # in order, so that no recursion is deeper than a layer
            self._classify(tensor)
            if tensor not in self._column_parallel:
                self._whole(tensor)
        if not is_step:
            return Graph({n: self._part(t, self._local_heads(t)) for n, t in graph.outputs.items()})
        logits = graph.outputs["logits"]
        widths = tuple(len(self._local_range(logits.width, rank=r)) for r in range(self._ranks))
        local = self._part(logits, self._local_range(logits.width))
        return Graph({"logits": GatherColumns(next(self._numbers), widths, self._rank == 0)(local)})

    def _classify(self, tensor: Tensor) -> None:
        """Record whether a tensor is column-parallel or row-parallel, if it is either."""
        if (source := _multiplied(tensor)) is not None:
            if isinstance(format := _product_operands(tensor).weights.format, Grouped):
                self._weight_groups[source] = max(BLOCK, format.group)
            is_cut = source in self._column_parallel
            (self._row_parallel if is_cut else self._column_parallel).add(tensor)
        elif isinstance(tensor.op, Combine) or (
            isinstance(tensor.op, ops.Add) and self._row_parallel.issuperset(tensor.inputs)
        ):
            self._row_parallel.add(tensor)
        elif rule := rule_for(tensor.op, _RULES):
            cut = rule.cut_operands(tensor.op, tensor)
            varying = [x for x in cut if not isinstance(x.op, Constant | State)]
            if varying and self._column_parallel.issuperset(varying):
                self._column_parallel.add(tensor)
        elif isinstance(tensor.op, StateOp):
            raise _cannot_cut(tensor)

    def _new_whole(self, tensor: Tensor) -> Tensor:
        """Return a tensor with all of its values, as every rank has it."""
        if tensor in self._row_parallel:
            return self._summed(self._term(tensor))
        if isinstance(tensor.op, ops.Embed):
            table, tokens = ops.Embed.operands(tensor)
            if not isinstance(table.op, AdapterWeights):
                return self._summed(self._local_embedding(table, tokens))
        return tensor.op(*map(self._whole, tensor.inputs)) if tensor.inputs else tensor

    def _summed(self, term: Tensor) -> Tensor:
        """Return the sum of the ranks' terms. Its number follows those of all that it needs."""
        return AllReduce(next(self._numbers))(term)

    def _local_embedding(self, table: Tensor, tokens: Tensor) -> Tensor:
        """Look up the tokens in this rank's part of the vocabulary. The others give zeros."""
        local = self._local_range(table.dim(0))
        offsets, is_local = (
            self._once(InRange(local.start, local.stop, gives), tokens)
            for gives in ("offset", "mask")
        )
        zeros = self._once(_vector(f"zeros.{table.width}", np.zeros(table.width)).op)
        return ops.Choose()(is_local, zeros, ops.Embed()(self._part(table, local), offsets))

    def _new_part(self, tensor: Tensor, columns: range) -> Tensor:
        """Return a range of a tensor's columns. For a cache it is heads, and for weights rows."""
        if not (rule := rule_for(tensor.op, _RULES)):
            raise _cannot_cut(tensor)
        return rule.part(self, tensor.op, tensor, columns)

    def part_from_operands(self, op: Op, tensor: Tensor, columns: range) -> Tensor:
        """Apply the op to the same columns of the operands that its rule cuts."""
        rule = rule_for(op, _RULES)
        assert rule
        cut = rule.cut_operands(op, tensor)
        return op(*(self._part(x, columns) if x in cut else self._whole(x) for x in tensor.inputs))

    def part_of_constant(self, op: Constant, tensor: Tensor, columns: range) -> Tensor:
        return rows_of(tensor, np.array(columns), _label(columns))

    def part_of_state(self, op: State, tensor: Tensor, columns: range) -> Tensor:
        blocks, heads = tensor.dim(0), len(columns) // tensor.dim(3)
        if self._is_context_parallel(tensor):  # a spare block takes the rows of the other ranks
            blocks = -(-blocks // len(self._group(tensor))) + 1
        return replace(op, type=Type((blocks, heads, *tensor.shape[2:]), tensor.format))()

    def part_of_matmul(self, op: ops.Matmul, tensor: Tensor, columns: range) -> Tensor:
        x, weights = op.operands(tensor)
        return op(self._whole(x), self._part(weights, columns))

    def part_of_adapt(self, op: ops.Adapt, tensor: Tensor, columns: range) -> Tensor:
        x, weights, adapters = op.operands(tensor)
        narrower = replace(op, width=len(columns))
        padded = np.resize(np.array(columns), narrower.stride)
        rows = np.add.outer(np.arange(op.count) * op.stride, padded).ravel()
        local_weights = rows_of(weights, rows, _label(columns))
        return narrower(self._whole(x), local_weights, self._whole(adapters))

    def part_of_reshape(self, op: Reshape, tensor: Tensor, columns: range) -> Tensor:
        width = len(columns)
        shape = (width // op.inner[1], op.inner[1]) if len(op.inner) > 1 else (width,)
        return self._part(View.source(tensor), columns).reshape(*shape)

    def part_of_write(self, op: CacheWrite, tensor: Tensor, columns: range) -> Tensor:
        if not self._is_context_parallel(tensor):
            return self.part_from_operands(op, tensor, columns)
        positions, slots, tables = map(self._whole, op.addresses(tensor))
        addresses = LocalAddressesOperands(positions, positions, positions, slots, tables)
        local, operands = self._address_translator(tensor, addresses), op.operands(tensor)
        parts = self._part(operands.cache, columns), self._part(operands.x, columns)
        return op(*parts, local("written"), slots, local("table"))

    def part_of_attention(self, op: Attention, tensor: Tensor, columns: range) -> Tensor:
        given = op.operands(tensor)
        queries = self._part(given.queries, columns)
        keys, values = (self._part(x, self._local_heads(x)) for x in (given.keys, given.values))
        firsts = given.firsts and self._whole(given.firsts)
        lasts, slots, tables = map(self._whole, op.addresses(tensor))
        sinks = None
        if isinstance(op, SinkAttention):
            heads = range(columns.start // tensor.dim(2), columns.stop // tensor.dim(2))
            sinks = self._part(tensor.inputs[0], heads)
        if not self._is_context_parallel(given.keys):
            return op.apply((sinks, queries, keys, values, firsts, lasts, slots, tables))

        # Attention on the wanted rows alone picks its addresses from those of all the rows.
        wanted = ops.Select.operands(slots).indices if isinstance(slots.op, ops.Select) else None

        def of_all_rows(x: Tensor) -> Tensor:
            return ops.Select.operands(x).table if wanted else x

        is_written = writes_state(given.keys)  # cross-attention's cache is written by another graph
        addresses = LocalAddressesOperands(
            firsts=of_all_rows(firsts or lasts),
            lasts=of_all_rows(lasts),
            positions=op.addresses(given.keys).positions if is_written else of_all_rows(lasts),
            slots=of_all_rows(slots),
            tables=tables,
        )
        local = self._address_translator(given.keys, addresses)
        bounds = [local(gives, op.window, bool(firsts)) for gives in ("firsts", "lasts")]
        bounds = [self._once(ops.Select(), x, wanted) if wanted else x for x in bounds]
        table = op.addresses(keys).tables if is_written else local("table")
        group, operands = self._group(given.keys), (queries, keys, values, *bounds, slots, table)
        if sinks and self._rank == group.start:  # the sinks must count only once
            partial = PartialSinkAttention(op.scale)(sinks, *operands)
        else:
            partial = PartialAttention(op.scale)(*operands)
        return MergeAttention(next(self._numbers), group.start, len(group))(partial)

    def _address_translator(
        self, cache: Tensor, addresses: LocalAddressesOperands[Tensor]
    ) -> Callable[..., Tensor]:
        """Return a function that makes a `LocalAddresses`, given the fields that differ by use."""
        table, group = addresses.tables.op, self._group(cache)
        assert isinstance(table, BlockTable)
        spare_block = -(-table.blocks // len(group))
        layout = len(group), group.index(self._rank), table.block_size, spare_block
        return lambda gives, *bounds: self._once(
            LocalAddresses(gives, *layout, bool(table.window), *bounds), *addresses
        )

    def _new_term(self, tensor: Tensor) -> Tensor:
        """Return this rank's term of the sum that gives a row-parallel tensor."""
        op = tensor.op
        if isinstance(op, ops.Add):
            return op(*map(self._term, tensor.inputs))
        if isinstance(op, Combine):
            results, shares = op.operands(tensor)
            return op(self._of_local_experts(results), self._whole(shares))
        operands = _product_operands(tensor)
        x, weights = operands.x, operands.weights
        if isinstance(op, ops.Adapt) and _multiplied(tensor):  # an adapter's second product
            return op.apply(operands._replace(x=self._term(x)))
        source, order = ops.Reorder.operands(x) if isinstance(x.op, ops.Reorder) else (x, None)
        local = self._local_columns(source)
        held = range(local.start - local.start % unit_of(weights.format), local.stop)
        x = self._part(source, local)
        if order is not None or held != local:
            # A group that straddles a cut is kept whole, with zeros for the other rank's columns.
            held = held if order is None else range(operands.x.width)
            needed = np.array(held) if order is None else order.op.evaluate([]).astype(int)
            name, is_local = name_of(weights), (local.start <= needed) & (needed < local.stop)
            x = ops.Reorder()(x, _vector(f"{name}.picks", (needed - local.start) * is_local))
            x = ops.Mul()(x, _vector(f"{name}.mask", is_local))
        return op.apply(operands._replace(x=x, weights=columns_of(weights, held)))

    def _of_local_experts(self, tensor: Tensor) -> Tensor:
        """Return a result of a layer's experts, which is right in the slots of this rank's own.

        The matmuls give zeros in the other slots.
        """
        op = tensor.op
        if not isinstance(op, ExpertMatmul):
            return op(*map(self._of_local_experts, tensor.inputs)) if tensor.rows else tensor
        x, weights, experts, bias = op.operands(tensor)
        local, stride = self._local_range(op.total, group=1), weights.dim(0) // op.count
        rows = range(local.start * stride, local.stop * stride)
        x = self._of_local_experts(x) if _follows_experts(x) else self._whole(x)
        parts = self._part(weights, rows), self._whole(experts), bias and self._part(bias, rows)
        return replace(op, count=len(local), first=local.start).apply((x, *parts))

    def _local_columns(self, x: Tensor) -> range:
        """Return this rank's columns of a column-parallel tensor."""
        head = 1
        for tensor in self._back_to_matmuls(x):
            if isinstance(tensor.op, Attention):
                keys = Attention.operands(tensor).keys
                local, queries_per_head = self._local_heads(keys), tensor.dim(1) // keys.dim(1)
                return range(local.start * queries_per_head, local.stop * queries_per_head)
            head = math.lcm(head, tensor.dim(2)) if len(tensor.shape) == 3 else head
        return self._local_range(x.width, head, self._weight_groups.get(x, BLOCK))

    def _back_to_matmuls(self, x: Tensor) -> Iterator[Tensor]:
        """Yield a column-parallel tensor and those before it, back to their matmuls."""
        yield x
        if _multiplied(x) is None:
            for operand in x.inputs:
                if operand in self._column_parallel:
                    yield from self._back_to_matmuls(operand)

    def _local_range(
        self, width: int, head: int = 1, group: int = BLOCK, rank: int | None = None
    ) -> range:
        """Return a rank's share of a width, in whole heads and if possible whole weight groups."""
        units = [unit for unit in (math.lcm(head, group), head) if width // unit >= self._ranks]
        if not units:
            raise UsageError(
                f"a layer has only {width // head} parts, and so cannot be cut into "
                f"{self._ranks} shards; lower --shards"
            )
        return _share(width, self._ranks, self._rank if rank is None else rank, units[0])

    def _is_context_parallel(self, cache: Tensor) -> bool:
        """Return whether a cache has fewer heads than there are ranks, and so is cut by blocks.

        A convolution's history has one position in a block, and is only ever cut by columns.
        """
        return cache.dim(1) < self._ranks and cache.dim(2) > 1

    def _group(self, cache: Tensor) -> range:
        """Return the context-parallel group: the ranks that share this one's KV head."""
        groups = (_share(self._ranks, cache.dim(1), head) for head in range(cache.dim(1)))
        return next(group for group in groups if self._rank in group)

    def _local_heads(self, cache: Tensor) -> range:
        """Return this rank's heads of a cache, as a range of columns."""
        heads, size = storage(cache).dim(1), cache.dim(3)
        if not self._is_context_parallel(cache):
            return _share(heads * size, self._ranks, self._rank, size)
        head = next(h for h in range(heads) if self._rank in _share(self._ranks, heads, h))
        return range(head * size, (head + 1) * size)


@dataclass(frozen=True)
class _Rule:
    """How to compute a range of the columns of an op's result."""

    # Takes the op and its result, and returns the operands that are cut to the same columns. The
    # result is column-parallel if there are any, besides constants and state, and they all are.
    cut_operands: Callable[[Any, Tensor], Sequence[Tensor]] = lambda op, tensor: ()
    # Builds that range of columns, from the sharder, the op, its result and the range.
    part: Callable[[_Sharder, Any, Tensor, range], Tensor] = _Sharder.part_from_operands


# An op with no rule is computed whole on every rank. An op on state with no rule is refused.
_RULES: dict[type[Op], _Rule] = {
    Constant: _Rule(part=_Sharder.part_of_constant),
    State: _Rule(part=_Sharder.part_of_state),
    ops.Matmul: _Rule(part=_Sharder.part_of_matmul),
    ops.Adapt: _Rule(part=_Sharder.part_of_adapt),
    Reshape: _Rule(lambda op, t: t.inputs, _Sharder.part_of_reshape),
    ops.Pointwise: _Rule(lambda op, t: t.inputs),
    ops.RmsNorm: _Rule(lambda op, t: [op.operands(t).x] if len(t.shape) == 3 else []),  # by head
    ops.Rope: _Rule(lambda op, t: [op.operands(t).x]),
    ops.Select: _Rule(lambda op, t: [op.operands(t).table]),
    CacheWrite: _Rule(
        lambda op, t: [op.operands(t).cache, op.operands(t).x], _Sharder.part_of_write
    ),
    Attention: _Rule(lambda op, t: [op.operands(t).queries], _Sharder.part_of_attention),
    Convolve: _Rule(lambda op, t: [op.operands(t).history, *op.operands(t).taps]),
}


def _follows_experts(x: Tensor) -> bool:
    """Return whether a tensor holds a value for each slot of a row's experts."""
    is_pointwise = isinstance(x.op, ops.Pointwise)
    return isinstance(x.op, ExpertMatmul) or (is_pointwise and _follows_experts(x.inputs[0]))


def _cannot_cut(tensor: Tensor) -> UsageError:
    return UsageError(
        f"this model has the op {tensor.op.label}, which cannot be cut into shards; "
        "leave out --shards"
    )


def _product_operands(tensor: Tensor) -> ops.MatmulOperands[Tensor] | ops.AdaptOperands[Tensor]:
    assert isinstance(tensor.op, ops.Matmul | ops.Adapt)
    return tensor.op.operands(tensor)


def _multiplied(tensor: Tensor) -> Tensor | None:
    """Return the activations that a matmul or an adapter multiplies, or None for other ops."""
    if isinstance(tensor.op, ops.Matmul):
        x = ops.Matmul.operands(tensor).x
        return ops.Reorder.operands(x).x if isinstance(x.op, ops.Reorder) else x
    if isinstance(tensor.op, ops.Adapt):
        x, weights, _ = ops.Adapt.operands(tensor)
        if ".lora_B" in name_of(weights):
            return ops.Adapt.operands(x).x if isinstance(x.op, ops.Adapt) else x
    return None


def _label(columns: range) -> str:
    return f"{columns.start}:{columns.stop}"


def _vector(name: str, values: Array) -> Tensor:
    return constant(name, Stored.of(values))
