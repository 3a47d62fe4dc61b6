"""Finds the patterns of ops that a device runs as one fused kernel.

A pattern is written as a Python expression, in which a call is an op by its label:

    rms_norm(total := add(x, residual), weight)

A name stands for any operand, and for the same one wherever it recurs. `_` is any operand, and
`...` is all of an op's remaining ones. An inner result may be needed outside the kernel only if
`:=` names it, and may change its shape on the way, as into heads, only inside `reshape(...)`. `add`
and `mul` match in either order.
"""

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TypeAlias

from lmcast.ir.graph import Graph, computed
from lmcast.ir.ops import Add, Mul
from lmcast.ir.paged import writes_state
from lmcast.ir.tensor import MODEL_OPS, Tensor

# Where a name's tensor is: an op, and the index of its operand or None for its result.
_Place: TypeAlias = tuple[Tensor, int | None]


@dataclass(frozen=True, eq=False)
class DeviceKernel:
    """Some ops that a device runs as one: those that match a pattern, or a single one.

    `kernel["x"]` is the tensor that the pattern names `x`. The last of the `ops` is the outermost.
    """

    name: str  # of the pattern, or else the op's label
    ops: tuple[Tensor, ...]
    places: Mapping[str, _Place] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Tensor:
        return _at(self.places[name])

    @property
    def result(self) -> Tensor:
        return self.ops[-1]

    def rewritten(self, new: Mapping[Tensor, Tensor]) -> "DeviceKernel":
        """Return the kernel in a graph whose ops have been replaced by their entries in `new`."""
        places = {name: (new[op], index) for name, (op, index) in self.places.items()}
        return replace(self, ops=tuple(new[op] for op in self.ops), places=places)


@dataclass(frozen=True)
class _Node:
    """A part of a pattern: an op with a `label`, or else any operand."""

    name: str | None = None
    label: str | None = None
    operands: Sequence["_Node"] = ()
    takes_more: bool = False  # whether the op may have further operands
    may_be_reshaped: bool = False


@dataclass(frozen=True)
class _Match:
    """The ops and the names of the part of a pattern that has matched so far."""

    ops: tuple[Tensor, ...] = ()
    places: Mapping[str, _Place] = field(default_factory=dict)


def claimed(
    graph: Graph, patterns: Mapping[str, str], accepts: Callable[[DeviceKernel], bool]
) -> list[DeviceKernel]:
    """Return the kernels that the patterns match and that are accepted. No two share an op.

    An earlier pattern wins. Raises ValueError if one is not well formed.
    """
    owners: dict[Tensor, DeviceKernel] = {}
    for name, text in patterns.items():
        root = _parsed(text)
        for tensor in computed(graph.tensors):
            for match in _matches(root, (tensor, None), _Match()):
                kernel = DeviceKernel(name, tuple(dict.fromkeys(match.ops)), match.places)
                is_free = owners.keys().isdisjoint(kernel.ops) and _stores_enough(graph, kernel)
                if is_free and not _needs_itself(kernel, owners) and accepts(kernel):
                    owners |= dict.fromkeys(kernel.ops, kernel)
                    break
    return list(dict.fromkeys(owners.values()))


@cache
def _parsed(text: str) -> _Node:
    try:
        root = _node(ast.parse(f"({text})", mode="eval").body)
    except SyntaxError as cause:
        raise ValueError(f"the pattern {text!r:.200} is no expression: {cause.msg}") from None
    if not root.label:
        raise ValueError(f"the pattern {text!r:.200} has no op")
    return root


def _node(expression: ast.expr) -> _Node:
    match expression:
        case ast.Name(name):
            return _Node(None if name == "_" else name)
        case ast.NamedExpr(ast.Name(name), ast.Call() as call):
            return replace(_node(call), name=name)
        case ast.Call(ast.Name("reshape"), [inner], []):
            return replace(_node(inner), may_be_reshaped=True)
        case ast.Call(ast.Name(label), [*given, ast.Constant(rest)], []) if rest is ...:
            return _op_node(label, given, takes_more=True)
        case ast.Call(ast.Name(label), given, []):
            return _op_node(label, given, takes_more=False)
    raise ValueError(f"in a pattern, {ast.unparse(expression):.80} is neither an op nor a name")


def _op_node(label: str, operands: Sequence[ast.expr], takes_more: bool) -> _Node:
    if label not in MODEL_OPS:
        raise ValueError(f"in a pattern, {label:.80} is no op; there are {', '.join(MODEL_OPS)}")
    return _Node(None, label, list(map(_node, operands)), takes_more)


def _at(place: _Place) -> Tensor:
    op, index = place
    return op if index is None else op.inputs[index]


def _matches(node: _Node, place: _Place, found: _Match) -> Iterator[_Match]:
    """Yield each way in which a part of a pattern matches the tensor at a place."""
    tensor = _at(place).base
    if node.name:
        if _at(found.places.get(node.name, place)).base is not tensor:
            return
        named = (tensor, None) if node.label else found.places.get(node.name, place)
        found = replace(found, places={**found.places, node.name: named})
    if not node.label:
        yield found
        return
    extra = len(tensor.inputs) - len(node.operands)
    if tensor.op.label != node.label or extra < 0 or (extra and not node.takes_more):
        return
    if _at(place).shape != tensor.shape and not node.may_be_reshaped:
        return
    indices = range(len(tensor.inputs))
    for order in (indices, indices[::-1]) if isinstance(tensor.op, Add | Mul) else (indices,):
        ways = [found]
        for operand, index in zip(node.operands, order, strict=False):
            ways = [more for way in ways for more in _matches(operand, (tensor, index), way)]
        yield from (replace(way, ops=(*way.ops, tensor)) for way in ways)


def _stores_enough(graph: Graph, kernel: DeviceKernel) -> bool:
    """Return whether the pattern names every inner result that is needed outside the kernel."""
    stored = {kernel.result, *(op for op, index in kernel.places.values() if index is None)}
    hidden = (op for op in kernel.ops if op not in stored and not writes_state(op))
    return all(op not in graph.results and {*graph.readers[op]} <= {*kernel.ops} for op in hidden)


def _needs_itself(kernel: DeviceKernel, owners: Mapping[Tensor, DeviceKernel]) -> bool:
    """Return whether one of a kernel's operands can be computed only after one of its own ops."""
    pending = [x.origin for op in kernel.ops for x in op.inputs if x.origin not in kernel.ops]
    seen: set[Tensor] = set()
    while pending:
        if (tensor := pending.pop()) not in seen:
            seen.add(tensor)
            pending += (x.origin for x in tensor.inputs)
            pending += owners[tensor].ops if tensor in owners else ()
    return not seen.isdisjoint(kernel.ops)
