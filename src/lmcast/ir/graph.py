"""Graphs of tensors, and regions, which are the parts of a graph that each run as one launch."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property

from lmcast.formats import Array
from lmcast.ir.leaves import Constant, Input, Leaf, State
from lmcast.ir.tensor import Mark, Tensor, View

# Takes a tensor and its rewritten inputs. Returns the tensor's replacement, or None to keep its op.
Rule = Callable[[Tensor, tuple[Tensor, ...]], Tensor | None]


@dataclass(frozen=True)
class Graph:
    """Some named outputs and all the tensors that they depend on. Printing it lists its ops."""

    outputs: Mapping[str, Tensor]

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """Every tensor in topological order, each as soon after its inputs as it can be."""
        depths: dict[Tensor, int] = {}
        stack = list(self.outputs.values())[::-1]
        while stack:
            tensor = stack[-1]
            if unseen := [x for x in tensor.inputs if x not in depths]:
                stack.extend(reversed(unseen))
            else:
                depths[stack.pop()] = 1 + max((depths[x] for x in tensor.inputs), default=0)
        return tuple(sorted(depths, key=depths.__getitem__))

    @cached_property
    def readers(self) -> Mapping[Tensor, list[Tensor]]:
        """For each tensor that is not a view, the ops that read it directly or through views."""
        readers: dict[Tensor, list[Tensor]] = {tensor.origin: [] for tensor in self.tensors}
        for tensor in computed(self.tensors):
            for x in tensor.inputs:
                readers[x.origin].append(tensor)
        return readers

    @cached_property
    def marks(self) -> Mapping[str, Tensor]:
        """The tensors that a `Mark` names, in order: the embedding and each layer's result."""
        return {t.op.name: t.origin for t in self.tensors if isinstance(t.op, Mark)}

    @cached_property
    def results(self) -> set[Tensor]:
        """The tensors that must be stored in memory: the outputs and the marked ones."""
        return {tensor.origin for tensor in (*self.outputs.values(), *self.marks.values())}

    @cached_property
    def layers(self) -> Mapping[Tensor, int]:
        """The first layer that needs each op. The embedding is −1; the head follows the last."""
        left, found = set(computed(self.tensors)), dict[Tensor, int]()
        for index, ends in enumerate([*([t] for t in self.marks.values()), self.outputs.values()]):
            found |= dict.fromkeys(layer := ancestors(ends, left), index - 1)
            left -= layer
        return found

    @cached_property
    def constants(self) -> Mapping[str, Constant]:
        return {t.op.name: t.op for t in self.tensors if isinstance(t.op, Constant)}

    def leaves(self, values: Mapping[str, Array]) -> dict[Tensor, Array]:
        """Return the value of each input and state tensor, given the values by name."""
        return {t: values[t.op.name] for t in self.tensors if isinstance(t.op, Input | State)}

    def rewrite(self, rule: Rule) -> "Graph":
        """Return the graph that results from applying a rule to each tensor, in order."""
        return self.replaced(self.rewritten(rule))

    def rewritten(self, rule: Rule) -> dict[Tensor, Tensor]:
        """Apply a rule as `rewrite` does, and return what becomes of each tensor."""
        new: dict[Tensor, Tensor] = {}
        for tensor in self.tensors:
            inputs = tuple(new[x] for x in tensor.inputs)
            new[tensor] = rule(tensor, inputs) or (
                tensor if inputs == tensor.inputs else tensor.op(*inputs)
            )
        return new

    def replaced(self, new: Mapping[Tensor, Tensor]) -> "Graph":
        """Return the graph with each output replaced by its entry in `new`."""
        return Graph({name: new[tensor] for name, tensor in self.outputs.items()})

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        names = {tensor: name for name, tensor in self.outputs.items()}
        lines = []
        for tensor in self.tensors:
            if isinstance(tensor.op, Leaf):
                names[tensor] = tensor.op.name
                scale = tensor.op.input_scale if isinstance(tensor.op, Constant) else None
                more = "" if scale is None else f", input_scale={scale}"
                lines.append(f"{tensor.op.label} {tensor.op.name}: {tensor.type}{more}")
                continue
            name = names.setdefault(tensor, f"%{len(lines)}")
            arguments = [names[x] for x in tensor.inputs]
            arguments += [f"{f.name}={getattr(tensor.op, f.name)}" for f in fields(tensor.op)]
            lines.append(f"{name}: {tensor.type} = {tensor.op.label}({', '.join(arguments)})")
        return "\n".join(lines)


def computed(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return the tensors that must be computed, which are all but the leaves and the views."""
    return [tensor for tensor in tensors if not isinstance(tensor.op, Leaf | View)]


def ancestors(tensors: Iterable[Tensor], among: Container[Tensor]) -> set[Tensor]:
    """Return the ops in `among` that compute the tensors, following inputs only within `among`."""
    found, pending = set[Tensor](), list(tensors)
    while pending:
        if (tensor := pending.pop().origin) in among and tensor not in found:
            found.add(tensor)
            pending += tensor.inputs
    return found


@dataclass(frozen=True, eq=False)
class Region:
    """The ops that one launch computes, in order. Only its `outputs` are stored in memory."""

    tensors: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    @cached_property
    def operands(self) -> tuple[Tensor, ...]:
        """What the region reads from outside: one tensor for each address."""
        read = dict.fromkeys(x.base for tensor in self.tensors for x in tensor.inputs)
        inside = set(self.tensors)
        return tuple(x for x in read if x not in inside)

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        """The tensors that the region reads from outside, with each view replaced by its origin."""
        return tuple(dict.fromkeys(x.origin for x in self.operands))

    @cached_property
    def signature(self) -> tuple[object, ...]:
        """A key that is equal for regions that differ only in which tensors they read."""
        number = {tensor: index for index, tensor in enumerate(self.operands + self.tensors)}
        return tuple(
            (t.op, t in self.outputs, *((number[x.base], x.type, x.origin.type) for x in t.inputs))
            for t in self.tensors
        )

    def __str__(self) -> str:
        return "+".join(tensor.op.label for tensor in self.tensors)


def clusters(region: Region) -> list[Region]:
    """Return the connected components of a region.

    The projections of Q, K and V form three components. The gate and up projections form one,
    because their product joins them.
    """
    parts: list[set[Tensor]] = []
    for tensor in region.tensors:
        joined = [part for part in parts if any(x.origin in part for x in tensor.inputs)]
        parts = [part for part in parts if part not in joined] + [{tensor}.union(*joined)]
    ordered = [tuple(t for t in region.tensors if t in part) for part in parts]
    return [Region(ops, tuple(t for t in ops if t in region.outputs)) for ops in ordered]
