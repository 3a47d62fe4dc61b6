"""Segments, which are what a device compiles: some ops of a model, as a graph of their own."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from lmcast.formats import Array, Paged
from lmcast.ir.graph import Graph, Region, computed
from lmcast.ir.leaves import Constant, Input, Leaf, State, Transient
from lmcast.ir.order import in_order, ops_in_order
from lmcast.ir.paged import storage, writes_state
from lmcast.ir.patterns import DeviceKernel
from lmcast.ir.tensor import Capacity, Mark, Tensor, View


@dataclass(frozen=True)
class Sample:
    """A segment's inputs at its capacity, and its state, while the model reads a real prompt."""

    inputs: Mapping[str, Array]
    state: Mapping[str, Array]  # as float32, and only as many blocks as the prompt has filled


@dataclass(frozen=True)
class Segment:
    """A graph that a device runs in one call, with the limits for which it is compiled."""

    graph: Graph
    capacity: Capacity  # a call never has more rows
    is_static: bool = False  # whether its shapes are fixed at the capacity, with calls padded
    length: int | None = None  # if set, a call is one sequence that sees up to this many positions
    int8_activations: bool = False  # whether quantised matmuls may round their inputs to int8
    fused: Sequence[DeviceKernel] = ()  # the patterns that the device has claimed
    sample: Sample | None = field(default=None, compare=False)  # with `--sample-prompt`

    @cached_property
    def kernels(self) -> list[DeviceKernel]:
        """The ops in order, as the device has taken them: in its fused kernels, or one by one."""
        return list(in_order(computed(self.graph.tensors), self.fused))

    @cached_property
    def ops(self) -> list[Tensor]:
        """The results to compute, in an order in which they can run. Views are not among them."""
        return [op for kernel in self.kernels for op in kernel.ops]

    @cached_property
    def inputs(self) -> dict[str, Tensor]:
        """The tensors that each call gets, by name."""
        return {t.op.name: t for t in self.graph.tensors if isinstance(t.op, Input)}

    @cached_property
    def outputs(self) -> dict[str, Tensor]:
        """The tensors that each call must fill, by name. Writes to state are not among them."""
        return {name: t for name, t in self.graph.outputs.items() if t.rows}

    @cached_property
    def constants(self) -> dict[str, Tensor]:
        """The weights and other constants that the ops read, by name."""
        return {t.op.name: t for t in self.graph.tensors if isinstance(t.op, Constant)}

    @cached_property
    def state(self) -> dict[str, Tensor]:
        """The state that the device must keep from call to call, by name."""
        return {
            t.op.name: t for t in self.graph.tensors if isinstance(t.op, State) and is_persistent(t)
        }

    def __str__(self) -> str:
        limits = {name: value for name, value in vars(self).items() if name in _LIMITS}
        fused = (f"fused {k.name}: ops {list(map(self.ops.index, k.ops))}\n" for k in self.fused)
        return f"{limits}\n{self.graph}\n{''.join(fused)}"


_LIMITS = ("capacity", "is_static", "length", "int8_activations")


@dataclass(frozen=True, eq=False)
class Cut:
    """A region as a graph of its own, with the way back from that graph to the whole model's.

    The graph's names are the same for every layer, so that layers can share what is compiled.
    """

    graph: Graph
    inputs: Mapping[str, Tensor]  # the model's tensor for each of the graph's inputs
    outputs: Mapping[str, Tensor]  # the model's tensor for each of the graph's outputs
    state: Mapping[str, str]  # the model's name for each state tensor that outlives a step
    ops: list[Tensor]  # the model's tensor for each of the graph's ops, in a segment's order
    fused: Sequence[DeviceKernel]  # of the graph's ops


def is_persistent(tensor: Tensor) -> bool:
    """Return whether a tensor is a constant, or is state that outlives a step."""
    op = storage(tensor).op
    return isinstance(op, Constant | State) and not isinstance(op, Transient)


def name_of(leaf: Tensor) -> str:
    """Return the name of an input, a constant or a state tensor."""
    assert isinstance(leaf.op, Leaf)
    return leaf.op.name


def cut_out(region: Region, fused: Iterable[DeviceKernel] = ()) -> Cut:
    """Copy a region into a graph of its own, with those of the `fused` kernels that it has.

    Each view of an outside tensor becomes an input.
    """
    made: dict[Tensor, Tensor] = {}
    leaves: dict[object, Tensor] = {}
    inputs: dict[str, Tensor] = {}
    state: dict[str, str] = {}

    def copy_of(x: Tensor) -> Tensor:
        if x in made or isinstance(x.op, Constant):
            return made.get(x, x)
        if x.origin in made:
            source = copy_of(View.source(x))
            return source if isinstance(x.op, Mark) else x.op(source)
        if isinstance(x.format, Paged):
            if (owner := storage(x)) not in leaves:
                assert isinstance(owner.op, State)
                name = f"state{len(state)}" if is_persistent(owner) else f"kept{len(leaves)}"
                state.update({name: owner.op.name} if is_persistent(owner) else {})
                leaves[owner] = replace(owner.op, name=name)()
            return leaves[owner]
        if (key := (x.base, x.type)) not in leaves:
            leaves[key] = x if isinstance(x.op, Input) else Input(f"x{len(inputs)}", x.type)()
            inputs[name_of(leaves[key])] = x
        return leaves[key]

    for tensor in region.tensors:
        made[tensor] = tensor.op(*map(copy_of, tensor.inputs))
    outputs = {f"y{index}": t for index, t in enumerate(t for t in region.outputs if t.rows)}
    kept = (t for t in region.tensors if is_persistent(t) or t is region.tensors[-1])
    writes = (made[t] for t in kept if writes_state(t))
    written = {f"{name_of(storage(write))}.written": write for write in writes}
    graph = Graph({name: made[tensor] for name, tensor in outputs.items()} | written)
    originals = {new: old for old, new in made.items()}
    kernels = [kernel.rewritten(made) for kernel in fused if kernel.result in made]
    ops = [originals[tensor] for tensor in ops_in_order(computed(graph.tensors), kernels)]
    return Cut(graph, inputs, outputs, state, ops, kernels)
