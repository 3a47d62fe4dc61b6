"""Chooses the format of each weight matrix under a `--quant` setting."""

from collections.abc import Iterator

from lmcast.bundle.manifest import CPU, CPU_LAYOUT_DEVICES, Settings
from lmcast.formats import F16, FLOATS, Grouped, WeightFormat
from lmcast.formats.levels import NL
from lmcast.ir.entry_points import OutputName
from lmcast.ir.graph import Graph
from lmcast.ir.leaves import AdapterWeights, Input
from lmcast.ir.ops import Embed, Matmul, Product, matrix_of
from lmcast.ir.paged import Attention
from lmcast.ir.recurrent import Scan
from lmcast.ir.tensor import Rows, Tensor

# The format of each matrix, by its name.
Formats = dict[str, WeightFormat]


def matrices(graph: Graph) -> list[str]:
    """Return the names of the model's weight matrices in order of use, without any adapter's."""
    uses = (tensor for tensor in graph.tensors if isinstance(tensor.op, Embed | Product))
    base_uses = (use for use in uses if not isinstance(matrix_of(use), AdapterWeights))
    return list(dict.fromkeys(map(_matrix, base_uses)))


def compact(bits: int, group: int) -> Grouped:
    """Return the format of so many bits that has the least error for its size."""
    return Grouped(bits, group, factored=group == 32, codebook=NL if bits == 4 else None)


def has_compact_int4(settings: Settings) -> bool:
    """Return whether `int4` means the `compact` formats, which only lmcast's own kernels can read.

    Any other device would have to widen their codes to bytes, so it gets evenly spaced levels.
    """
    return settings.quant == "int4" and has_own_kernels(settings)


def has_own_kernels(settings: Settings) -> bool:
    """Return whether lmcast writes the device's kernels, as it does for the CPU and the GPUs."""
    return settings.device.partition(":")[0] in (CPU, *CPU_LAYOUT_DEVICES)


def step_formats(graph: Graph, settings: Settings) -> Formats:
    """Return the text model's formats. Under int4, the most sensitive matrices get more bits."""
    if settings.quant != "int4":
        return _uniform(graph, settings.quant, settings.group)
    bits = dict.fromkeys(matrices(graph), 4) | dict.fromkeys(_sensitive(graph), 6)
    bits |= dict.fromkeys(_gates(graph), 8)
    if not has_compact_int4(settings):
        return {matrix: Grouped(count, settings.group) for matrix, count in bits.items()}
    # The codebook lowers the error by enough to pay for a smaller output head, which is large.
    if logits := graph.outputs.get(OutputName.LOGITS):
        bits |= dict.fromkeys(_projection(logits), 5)
    return {matrix: compact(count, settings.group) for matrix, count in bits.items()}


def draft_formats(graph: Graph, settings: Settings) -> Formats:
    """Return a draft head's formats. None gets more bits, since its errors change no answer."""
    if has_compact_int4(settings):
        return dict.fromkeys(matrices(graph), compact(4, settings.group))
    return _uniform(graph, settings.quant, settings.group)


def prefill_formats(graph: Graph, settings: Settings) -> Formats:
    """Return the formats of a graph that always runs many rows, which have at least 8 bits.

    Such a graph is bound by arithmetic and not by memory, so fewer bits would gain no speed.
    """
    return _uniform(graph, settings.quant if settings.quant in FLOATS else "int8", settings.group)


def tower_formats(graph: Graph, settings: Settings) -> Formats:
    """Return a tower's formats. Its patch and position embeddings are cheap, and stay float."""
    first = (
        tensor
        for tensor in graph.tensors
        if isinstance(tensor.op, Embed)
        or (isinstance(tensor.op, Matmul) and isinstance(Matmul.operands(tensor).x.op, Input))
    )
    floats = dict.fromkeys(map(_matrix, first), FLOATS.get(settings.quant, F16))
    return {m: floats.get(m, format) for m, format in prefill_formats(graph, settings).items()}


def _uniform(graph: Graph, quant: str, group: int) -> Formats:
    format = FLOATS.get(quant) or Grouped(int(quant.removeprefix("int")), group)
    return dict.fromkeys(matrices(graph), format)


def _sensitive(graph: Graph) -> Iterator[str]:
    """Yield the matrices in which rounding hurts most.

    Those are the value projections, which are small, and all that follows the last attention: no
    later layer can make up for it, and prefill skips it anyway. Experts are too large for that.
    """
    before_attention: set[Tensor] = set()
    for tensor in reversed(graph.tensors):
        if isinstance(tensor.op, Attention):
            yield from _projection(Attention.operands(tensor).values)
        if isinstance(tensor.op, Attention) or tensor in before_attention:
            before_attention.update(tensor.inputs)
        elif isinstance(tensor.op, Matmul) and tensor.rows is Rows.WANTED:
            yield _matrix(tensor)


def _gates(graph: Graph) -> Iterator[str]:
    """Yield the matrices of each scan's gates. They are tiny, and their errors add up over rows."""
    for operands in (Scan.operands(t) for t in graph.tensors if isinstance(t.op, Scan)):
        yield from _projection(operands.decays) + _projection(operands.strengths)


def _matrix(use: Tensor) -> str:
    return matrix_of(use).name


def _projection(tensor: Tensor) -> list[str]:
    """Return the name of the matrix that makes a tensor's values, or none if the graph lacks it."""
    if isinstance(tensor.op, Matmul):
        return [_matrix(tensor)]
    source = next((x for x in tensor.inputs if x.rows), None)
    return _projection(source) if source else []
