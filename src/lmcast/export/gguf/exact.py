"""Finds for each of a bundle's matrices a GGUF type that holds exactly its values."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lmcast.errors import UsageError
from lmcast.export.gguf.tensors import TYPES_BY_NAME, roundable_matrices
from lmcast.formats import F16, F32, Array, Coded, Grouped, Plain, Stored
from lmcast.ir.graph import Graph
from lmcast.nn.originals import Original
from lmcast.sources.gguf.blocks import TYPES, Blocks, TensorType
from lmcast.units import in_units

# The types into which other formats are widened, from the smallest.
_WIDER = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q6_K", "Q8_0")

# The types that a file of each of these kinds mixes, beside the one that it is named for.
_MIXES = {"Q4_0": ("Q6_K", "Q8_0"), "Q4_K_M": ("Q4_K", "Q5_K", "Q5_0", "Q5_1", "Q6_K", "Q8_0")}


@dataclass(frozen=True)
class ExactTensors:
    """Gives a checkpoint's tensors again, with the values of a bundle's constants."""

    bundle: str  # what errors call it
    constants: Mapping[str, Stored]
    originals: Mapping[str, Original]
    file_type: str | None  # the one that the user has asked for

    def text(self, graph: Graph) -> dict[str, Stored]:
        """Return the text model's tensors. Raise UsageError if no type holds one of them."""
        tensors, before, after, roundable = {}, 0.0, 0.0, roundable_matrices(graph)
        for name, original in self._behind(graph).items():
            parts = [self.constants[constant] for constant in original.constants]
            if original.constants[0] not in roundable or self.file_type == "F32":
                tensors[name] = original.restore([_as_floats(part) for part in parts])
                continue
            if not (type := self._type_for(parts, original.shape[-1])):
                raise self._refusal(name, parts)
            tensors[name] = original.restore([_recoded(part, type) for part in parts])
            before += sum(_size(part, part.format or F32) for part in parts)
            after += sum(_size(part, type.format) for part in parts)
        if after > 1.1 * before:
            warnings.warn(
                f"GGUF lacks some of the bundle's formats, so its matrices are widened from "
                f"{in_units(before)} to {in_units(after)}, which keeps their values",
                stacklevel=1,
            )
        return tensors

    def tower(self, graph: Graph) -> dict[str, Stored]:
        """Return the tower's tensors. Those that no smaller type holds are F32."""
        tensors = {}
        for name, original in self._behind(graph).items():
            parts = [self.constants[constant] for constant in original.constants]
            is_matrix = (
                len(original.shape) == 2
                and parts[0].shape == original.shape
                and self.file_type != "F32"
            )
            type = self._type_for(parts, original.shape[-1]) if is_matrix else None
            tensors[name] = original.restore(
                [_recoded(part, type) if type else _as_floats(part) for part in parts]
            )
        return tensors

    def _refusal(self, name: str, parts: Sequence[Stored]) -> UsageError:
        formats = " and ".join(dict.fromkeys((part.format or F32).name for part in parts))
        kind = f"a {self.file_type} file cannot hold" if self.file_type else "no GGUF type holds"
        return UsageError(
            f"{kind} exactly the values of {name} in {self.bundle}, which is {formats} with rows "
            f"of {parts[0].shape[-1]}; --type F32 holds every format. For a smaller file, export "
            "the bundle's source, and measure that file with `lmcast eval`"
        )

    def _behind(self, graph: Graph) -> dict[str, Original]:
        """Return the checkpoint's tensors that a graph's constants were made from."""
        originals, used = self.originals.items(), graph.constants
        return {name: original for name, original in originals if original.constants[0] in used}

    def _type_for(self, parts: Sequence[Stored], width: int) -> TensorType | None:
        """Return the type of the parts' own format, or else the smallest that holds them all."""
        own = [type.name for type in TYPES.values() if type.format == parts[0].format]
        allowed = self.file_type and (self.file_type, *_MIXES.get(self.file_type, ()))
        names = (name for name in (*own, *_WIDER) if not allowed or name in allowed)
        types = (TYPES_BY_NAME[name] for name in names if width % TYPES_BY_NAME[name].size == 0)
        return next((type for type in types if all(_holds(type, part) for part in parts)), None)


def _holds(type: TensorType, matrix: Stored) -> bool:
    """Return whether a type can store a matrix with no rounding."""
    source, target = matrix.format, type.format
    if not (isinstance(type, Blocks) and isinstance(source, Grouped)) or matrix.order is not None:
        return source == target and matrix.order is None
    if source == target:  # but some types keep their factors in fewer bits than lmcast does
        return not source.factored or all(_survives(type, matrix, r) for r in matrix.slabs())
    assert isinstance(target, Grouped)
    if (source.scale, source.factored) != (F16, target.factored) or source.group % target.group:
        return False
    levels = source.levels.of(np.arange(source.levels.count))
    least = -levels.max() if source.offset == "z" else levels.min()  # less the largest zero point
    lowest, count = target.levels.lowest, target.levels.count
    return (
        (source.offset == "m") == (target.offset == "m")
        and not target.codebook
        and bool(lowest <= least and levels.max() < lowest + count)
    )


def _survives(type: Blocks, matrix: Stored, rows: slice) -> bool:
    """Return whether some rows have the same values after they are packed and unpacked."""
    coded = matrix.fetch(rows)
    assert isinstance(coded, Coded)
    if coded.codes.shape[1] % type.size:
        return False
    unpacked = type.unpack(type.pack(coded).reshape(len(coded.codes), -1))
    return np.array_equal(unpacked.decode(), coded.decode())


def _recoded(matrix: Stored, type: TensorType) -> Stored:
    """Return a matrix in the format of a type that `_holds` it."""
    if (target := type.format) == matrix.format:
        return matrix
    assert isinstance(target, Grouped)

    def fetch(rows: slice) -> Coded:
        coded = matrix.fetch(rows)
        assert isinstance(coded, Coded)
        source, width = coded.format, coded.codes.shape[1]

        def spread(name: str, every: int) -> Array:
            own = next(field.every for field in source.fields if field.name == name)
            return np.repeat(coded.fields[name], own // every, axis=1)[:, : -(-width // every)]

        levels = source.levels.of(coded.codes) - (spread("zero", 1) if source.offset == "z" else 0)
        fields = {field.name: spread(field.name, field.every) for field in target.fields}
        return Coded(target, target.levels.codes(levels), fields)

    return Stored(matrix.shape, fetch, target)


def _as_floats(tensor: Stored) -> Stored:
    return tensor.changed(lambda values: values)


def _size(matrix: Stored, format: Plain | Grouped) -> float:
    """Return about how many bytes a matrix takes in a format."""
    if isinstance(format, Plain):
        return float(format.row_bytes(matrix.shape[1]) * matrix.shape[0])
    bits = format.bits + sum(8 * f.element.dtype.itemsize / f.every for f in format.fields)
    return matrix.shape[0] * matrix.shape[1] * bits / 8
