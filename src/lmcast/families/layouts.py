"""Brings the ways in which checkpoints store experts into the one that the graphs take.

That has three stacks for each layer, of the shape [experts, outputs, inputs]: `gate_proj.weight`,
`up_proj.weight` and `down_proj.weight`, in a module named `experts`. A checkpoint may instead have
a module for each expert, or hold the gate and up projections in one tensor.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from lmcast.errors import SourceError
from lmcast.formats import Array, Stored
from lmcast.nn.config import Config

Item = TypeVar("Item")

_NUMBERED = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)\.weight")
_STACKED = re.compile(r"(.+\.experts)\.(gate_up_proj|gate_proj|up_proj|down_proj)(?:\.weight)?")
_PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}  # the older names


@dataclass(frozen=True)
class TensorLayout:
    """How a family's checkpoints differ from what its graph takes. A subclass may change more."""

    renames: Sequence[tuple[str, str]] = ()  # regular expressions and their replacements
    # The end of the name of a plain MLP's module whose rows are the gate's, and then the up
    # projection's. The graph takes them as `gate_proj` and `up_proj`, beside that module.
    gate_and_up: str | None = None

    def renamed(self, items: Mapping[str, Item]) -> dict[str, Item]:
        """Return tensors or modules under the names that the graph has for them."""
        found = dict(items)
        for pattern, replacement in self.renames:
            found = {re.sub(pattern, replacement, name): item for name, item in found.items()}
        return found

    def cut_apart(
        self, items: Mapping[str, Item], halve: Callable[[Item], Sequence[Item]]
    ) -> dict[str, Item]:
        """Return tensors or modules, with each that is `gate_and_up` replaced by its halves."""
        found = dict(items)
        for name, item in items.items():
            module = name.removesuffix(".weight")
            if self.gate_and_up and module.endswith(self.gate_and_up):
                del found[name]
                parent, ending = module.rpartition(".")[0], name.removeprefix(module)
                for part, half in zip(("gate_proj", "up_proj"), halve(item), strict=True):
                    found[f"{parent}.{part}{ending}"] = half
        return found

    def arranged(self, tensors: Mapping[str, Stored], config: Any) -> dict[str, Stored]:
        """Return renamed tensors as the graph takes them, or raise SourceError."""
        tensors = self.cut_apart(tensors, halved)
        if not config.routing:
            return tensors
        found: dict[str, Stored] = {}
        for name, tensor in tensors.items():
            if (stacked := _STACKED.fullmatch(name)) and len(tensor.shape) == 3:
                _require_count(stacked[1], name, tensor.shape[0], config)
                if not all(tensor.shape):
                    raise SourceError(f"{name} has the shape {list(tensor.shape)}, and so is empty")
                found |= self._unfused(stacked[1], stacked[2], tensor)
            elif not _NUMBERED.fullmatch(name):
                found[name] = tensor
        numbered = dict(_stacks_of_numbered(tensors, config.routing.count))
        if twice := found.keys() & numbered.keys():
            raise SourceError(f"the checkpoint has {min(twice)} both stacked and expert by expert")
        return found | numbered

    def views(self, arrays: Mapping[str, Array], config: Any) -> dict[str, Array]:
        """Return views of a `transformers` model's parameters, named and shaped as `arranged`."""
        found = {}
        for name, array in self.cut_apart(arrays, lambda both: np.split(both, 2)).items():
            if not (stacked := _STACKED.fullmatch(name)):
                found[name] = array
            elif stacked[2] != "gate_up_proj":
                found[f"{stacked[1]}.{stacked[2]}.weight"] = array
            else:
                for part, rows in self.halves(array.shape[1]).items():
                    found[f"{stacked[1]}.{part}.weight"] = array[:, as_slice(rows)]
        return found

    def halves(self, rows: int) -> dict[str, range]:
        """Return which rows of an expert's `gate_up_proj` belong to each of the two projections."""
        return {"gate_proj": range(rows // 2), "up_proj": range(rows // 2, rows)}

    def _unfused(self, module: str, part: str, stack: Stored) -> dict[str, Stored]:
        if part != "gate_up_proj":
            return {f"{module}.{part}.weight": stack}
        return {
            f"{module}.{half}.weight": stack_of([m.sliced(rows) for m in stack.matrices()])
            for half, rows in self.halves(stack.shape[1]).items()
        }


def halved(matrix: Stored) -> list[Stored]:
    """Return the first half of a matrix's rows, and the second."""
    rows = matrix.shape[0] if matrix.shape else 0
    return [matrix.sliced(range(rows // 2)), matrix.sliced(range(rows // 2, rows))]


def as_slice(rows: range) -> slice:
    return slice(rows.start, rows.stop, rows.step)


def stack_of(matrices: Sequence[Stored]) -> Stored:
    """Return matrices of one shape as a stack."""
    return Stored.stack(Stored.joined(matrices), len(matrices))


def _require_count(module: str, name: str, found: int, config: Config) -> None:
    assert config.routing
    if found != (count := config.routing.count):
        fault = (
            f"{module}.{found} is missing" if found < count else f"{module}.{count} is left over"
        )
        raise SourceError(f"{name} holds {found} experts and the config has {count}, so {fault}")


def _stacks_of_numbered(tensors: Mapping[str, Stored], count: int) -> list[tuple[str, Stored]]:
    """Stack the matrices of experts that each have their own module, and name each stack."""
    stacks = []
    matches = [found for name in tensors if (found := _NUMBERED.fullmatch(name))]
    if extra := [found[0] for found in matches if int(found[2]) >= count]:
        raise SourceError(f"the config has {count} experts, so the tensor {extra[0]} is left over")
    for module, part in dict.fromkeys((found[1], found[3]) for found in matches):
        names = [f"{module}.{index}.{part}.weight" for index in range(count)]
        if missing := [name for name in names if name not in tensors]:
            raise SourceError(
                f"the checkpoint has no tensor {missing[0]}, which its config calls for"
            )
        shapes = {tensors[name].shape: name for name in reversed(names)}
        if len(shapes) > 1 or any(len(shape) != 2 for shape in shapes):
            listed = ", and ".join(f"{name} has {list(shape)}" for shape, name in shapes.items())
            raise SourceError(f"the experts must be matrices of one shape, but {listed}")
        stack = stack_of([tensors[name] for name in names])
        stacks.append((f"{module}.{_PARTS.get(part, part)}.weight", stack))
    return stacks
