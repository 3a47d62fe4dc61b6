"""Chooses the type of each tensor of an export, in the same mixes as llama.cpp's quantiser."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from lmcast.errors import UsageError
from lmcast.export.gguf.writer import TensorToWrite
from lmcast.families.gguf import GgufMapping
from lmcast.families.gguf.tower import TowerMapping
from lmcast.formats import MXFP4, Array, Stored, WeightFormat
from lmcast.ir.graph import Graph
from lmcast.ir.leaves import FloatWeights
from lmcast.nn.config import Config
from lmcast.nn.originals import unstacked
from lmcast.nn.vision_config import VisionConfig
from lmcast.quantise.default_formats import matrices
from lmcast.sources.gguf.blocks import TYPES, TensorType

# The types of file that can be written, and their numbers in `general.file_type`.
FILE_TYPES = {"F32": 0, "F16": 1, "BF16": 32, "Q8_0": 7, "Q4_0": 2, "Q4_K_M": 15}

# Those numbers for a bundle's export, by the type that most of its bytes have.
_MOSTLY = FILE_TYPES | {"Q4_1": 3, "Q5_0": 8, "Q5_1": 9, "Q2_K": 10, "Q3_K": 12, "Q4_K": 15}
_MOSTLY |= {"Q5_K": 17, "Q6_K": 18, "IQ4_NL": 25, "IQ4_XS": 30, "MXFP4": 38}

_TABLE, _HEAD = "model.embed_tokens.weight", "lm_head.weight"

TYPES_BY_NAME = {type.name: type for type in TYPES.values()}

# The type that replaces each one for a matrix whose width is not a multiple of its block size.
_FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


@dataclass(frozen=True)
class TextTensors:
    """The tensors of a text model's file, of one of the `FILE_TYPES`.

    Without a type, each tensor has the format of a GGUF type already, and is not rounded again.
    """

    mapping: GgufMapping
    config: Config
    file_type: str | None
    graph: Graph
    stored: Mapping[str, Stored]

    @cached_property
    def formats(self) -> dict[str, WeightFormat]:
        """The format in which each of the graph's matrices will be stored."""
        return {name: self._type(_source_of(name)).format for name in matrices(self.graph)}

    @cached_property
    def _roundable(self) -> set[str]:
        return set(map(_source_of, roundable_matrices(self.graph)))

    def entries(self, calibrated: Mapping[str, Stored]) -> list[TensorToWrite]:
        """Return the file's tensors. `calibrated` has new values for some constants."""
        entries, constants = [], self.graph.constants
        for source_name, parts in _used(self.graph, self.stored).items():
            name, values = self._name(source_name), self.stored[source_name]
            if is_calibrated := bool(calibrated.keys() & parts):
                new = [calibrated.get(part, constants[part].stored) for part in parts]
                values = (
                    unstacked(values.shape, new) if len(values.shape) == 3 else Stored.joined(new)
                )
            values = self.mapping.write_tensor(name, values, self.config, is_calibrated)
            type = self._type(source_name)
            if not self.file_type and type.name != "F32" and _own_type(values) != type:
                raise UsageError(
                    f"llama.cpp keeps {source_name} in another order, in which {type.name} cannot "
                    "hold the bundle's values exactly; --type F32 holds them"
                )
            if values.order is not None:  # a GGUF has its columns in order
                values = values.changed(lambda weights: weights)
            entries.append(TensorToWrite(name, values, type))
        return entries

    def _name(self, source_name: str) -> str:
        # A tied model may have stored its one table under either name.
        is_table = source_name == _HEAD and _TABLE not in self.graph.constants
        if not (name := self.mapping.gguf_name(_TABLE if is_table else source_name)):
            architecture = self.mapping.architecture
            raise UsageError(f"llama.cpp's {architecture} has no place for {source_name}")
        return name

    def _type(self, source_name: str) -> TensorType:
        name, source, kind = self._name(source_name), self.stored[source_name], self.file_type
        if source_name not in self._roundable:
            return TYPES_BY_NAME["F32"]
        if not kind:
            return _own_type(source)
        if kind.startswith("Q") and source.flat and source.flat.format == MXFP4:
            return TYPES_BY_NAME["MXFP4"]
        head = _HEAD if _HEAD in self.graph.constants else _TABLE
        if kind.startswith("Q4") and source_name == head:
            kind = "Q6_K"
        elif kind == "Q4_K_M":
            kind = _in_medium_mix(name, self.config.num_hidden_layers)
        while source.shape[-1] % TYPES_BY_NAME[kind].size:
            kind = _FALLBACKS.get(kind, "F16")
        return TYPES_BY_NAME[kind]


def roundable_matrices(graph: Graph) -> set[str]:
    """Return the constants that need not be F32 in a file: the matrices, but for the routers."""
    routers = (name for name, op in graph.constants.items() if isinstance(op, FloatWeights))
    return set(matrices(graph)).difference(routers)


def file_type_number(file_type: str | None, entries: Iterable[TensorToWrite]) -> int:
    """Return the value of `general.file_type`, which without a type follows the largest share."""
    sizes = Counter[str]()
    for entry in entries:
        sizes[entry.type.name] += entry.size
    return _MOSTLY[file_type or max(sizes, key=sizes.__getitem__)]


def _own_type(tensor: Stored) -> TensorType:
    """Return the type that has a tensor's format, or else F32."""
    format = (tensor.flat or tensor).format if tensor.order is None else None
    return next((t for t in TYPES.values() if t.format == format), TYPES_BY_NAME["F32"])


def _in_medium_mix(name: str, layers: int) -> str:
    """Return a matrix's type in Q4_K_M.

    V and the down projection get more bits in the first and last eighth of the layers, and in
    every third layer between.
    """
    match name.split("."):
        case ["blk", number, "attn_v" | "ffn_down" | "ffn_down_exps", _]:
            layer, eighth = int(number), layers // 8
            is_outer = layer < eighth or layer >= 7 * layers // 8
            return "Q6_K" if is_outer or (layer - eighth) % 3 == 2 else "Q4_K"
        case ["blk", _, "attn_qkv", _]:
            return "Q5_K"
    return "Q4_K"


def float_entries(tensors: Mapping[str, Array]) -> list[TensorToWrite]:
    """Return entries that store these arrays in F32."""
    return [
        TensorToWrite(name, Stored.of(values), TYPES_BY_NAME["F32"])
        for name, values in tensors.items()
    ]


def tower_entries(
    mapping: TowerMapping,
    config: VisionConfig,
    kind: str | None,
    graph: Graph,
    stored: Mapping[str, Stored],
) -> list[TensorToWrite]:
    """Return the tensors of an mmproj file, with matrices in the type `kind`, or in their own."""
    entries = []
    for source_name in _used(graph, stored):
        name = mapping.names.to_gguf(source_name)
        assert name, source_name
        values = mapping.write_tensor(name, stored[source_name], config)
        is_matrix = len(values.shape) == 2 and name != "v.position_embd.weight"
        type = TYPES_BY_NAME[kind] if kind else _own_type(values)
        entries.append(TensorToWrite(name, values, type if is_matrix else TYPES_BY_NAME["F32"]))
    return entries


def _source_of(constant: str) -> str:
    """Return the name of the checkpoint's tensor that a constant is, or is a part of."""
    return constant.partition("[")[0]


def _used(graph: Graph, stored: Mapping[str, Stored]) -> dict[str, list[str]]:
    """Return the checkpoint's tensors that a graph reads, each with its constants in order."""
    found: dict[str, list[str]] = {}
    for name in graph.constants:
        if _source_of(name) in stored:
            found.setdefault(_source_of(name), []).append(name)
    return {name: sorted(parts, key=lambda p: (len(p), p)) for name, parts in found.items()}
