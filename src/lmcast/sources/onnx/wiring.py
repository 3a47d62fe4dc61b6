"""Checks that a graph's nodes are joined as its family's are.

Each module's input is written as a formula of the modules before it, and compared with the
family's. Ops that only change a value's type or layout are left out of a formula.
"""

from collections.abc import Collection, Iterator

from lmcast.sources.onnx.graph import Graph, Node
from lmcast.sources.onnx.tensors import FUSED, NORMS, is_lookup, module_of

_MATMULS = ("MatMul", "MatMulNBits")
_MOVES = ("Cast", "Identity", "Reshape", "Transpose")
_EMBEDDING = "the embedding"

# A known family's formulas are at most half as deep, and those of a graph with a cycle have no end.
_DEEPEST = 16


def check_wiring(graph: Graph, layers: int) -> None:
    formulas = _Formulas(graph)
    expected = dict(_expected(layers, formulas.modules))
    for node in graph.of(*_MATMULS, *NORMS):
        module = _module(node)
        found = " + ".join(sorted(formulas.of(name) for name in _operands(node)))
        if found != (right := expected.get(module, "nothing")):
            graph.refuse(f"{module} takes {found:.300}, where its family's takes {right}")
    if (found := formulas.of("logits")) != "lm_head":
        graph.refuse(f"its logits are {found:.300}, and not the result of lm_head")


def _expected(layers: int, modules: Collection[str]) -> Iterator[tuple[str, str]]:
    """The input of each module that a model may have. LFM2 has other names for its norms."""
    stream = [_EMBEDDING]
    for at in (f"model.layers.{index}." for index in range(layers)):
        is_lfm2 = f"{at}ffn_layernorm" in modules
        names = ("operator", "ffn") if is_lfm2 else ("input", "post_attention")
        first, second = (f"{at}{name}_layernorm" for name in names)
        yield first, " + ".join(sorted(stream))
        residual = _sum_in(first) if len(stream) > 1 else _EMBEDDING

        attention, mix = f"{at}self_attn.", f"{at}conv.in_proj"
        yield from ((f"{attention}{part}_proj", first) for part in ("q", "k", "v", "qkv"))
        yield from ((f"{attention}{part}_norm", f"{attention}{part}_proj") for part in "qk")
        kind = "norm" if f"{attention}q_norm" in modules else "proj"
        queries, keys = (f"rope({attention}{part}_{kind})" for part in "qk")
        yield f"{attention}o_proj", _attention(queries, keys, f"{attention}v_proj")
        yield mix, first
        convolved = f"{at}conv.conv({_product(f'{mix}[0]', f'{mix}[2]')})"
        yield f"{at}conv.out_proj", _product(f"{mix}[1]", convolved)
        mixed = f"{at}conv.out_proj" if mix in modules else f"{attention}o_proj"
        yield second, " + ".join(sorted([residual, mixed]))

        yield from ((f"{at}mlp.{part}_proj", second) for part in ("gate", "up", "gate_up"))
        gate = f"{at}mlp.gate_proj"
        yield f"{at}mlp.down_proj", _product(_product(gate, f"sigmoid({gate})"), f"{at}mlp.up_proj")
        stream = [_sum_in(second), f"{at}mlp.down_proj"]
    yield "model.norm", " + ".join(sorted(stream))
    yield "lm_head", "model.norm"


class _Formulas:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.modules = {_module(node) for node in graph.of(*_MATMULS, *NORMS)}
        self._biased = {module_of(name) for node in graph.of("Add") for name in node.inputs}

    def of(self, value: str, depth: int = 0) -> str:
        if depth > _DEEPEST:
            self._graph.refuse(f"{value} is computed from itself, or in too many steps")
        if not (node := self._graph.producers.get(value)):
            return value
        place = node.outputs.index(value)
        if node.op in NORMS:
            return {0: _module(node), 3: _sum_in(_module(node))}.get(place, value)
        if node.op in _MATMULS:
            return _module(node) + " before its bias" * (_module(node) in self._biased)
        if is_lookup(node):
            return _EMBEDDING
        return self._computed(node, place, depth + 1) or f"the result of {node.op} {node.name}"

    def _computed(self, node: Node, place: int, depth: int) -> str | None:
        """None if no family has this op here."""

        def operand(index: int) -> str:
            return self.of(node.input(index), depth)

        match node.op, place:
            case op, 0 if op in _MOVES:
                return operand(0)
            case "Split", _:
                return _part(operand(0), place)
            case "Add", 0:
                bias = int(self._graph.is_constant(node.input(1)))
                module = module_of(node.input(bias))
                return module if operand(1 - bias) == f"{module} before its bias" else None
            case "Mul", 0:
                return _product(operand(0), operand(1))
            case "Sigmoid", 0:
                return f"sigmoid({operand(0)})"
            case "RotaryEmbedding", 0:
                return f"rope({operand(0)})"
            case "CausalConvWithState", 0:
                return f"{_module(node)}({operand(0)})"
            case "GroupQueryAttention", 0:
                is_packed = not node.input(1)
                q, k, v = (_part(operand(0), i) if is_packed else operand(i) for i in range(3))
                if node.attributes.get("do_rotary"):
                    q, k = f"rope({q})", f"rope({k})"
                return _attention(q, k, v)
        return None


def _operands(node: Node) -> list[str]:
    """A norm that also adds the residual has two."""
    return node.inputs[: 2 if node.op.startswith("Skip") else 1]


def _module(node: Node) -> str:
    return module_of(node.input(len(_operands(node))))


def _part(whole: str, index: int) -> str:
    """Of a fused module's result, or of another that is split."""
    owner, _, name = whole.rpartition(".")
    parts = FUSED.get(name, ())
    return f"{owner}.{parts[index]}" if index < len(parts) else f"{whole}[{index}]"


def _sum_in(norm: str) -> str:
    return f"the sum in {norm}"


def _attention(queries: str, keys: str, values: str) -> str:
    return f"attention({queries}, {keys}, {values})"


def _product(*factors: str) -> str:
    """The same in whatever order they were multiplied."""
    return f"({' × '.join(sorted(factors))})"
