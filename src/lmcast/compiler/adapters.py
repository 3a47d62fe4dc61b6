"""Matches `--lora` adapters to a model's modules, and refuses those that were made for another."""

import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from lmcast.errors import SourceError
from lmcast.formats import Grouped, Stored
from lmcast.ir.graph import Graph
from lmcast.ir.ops import Embed, Matmul, matrix_of
from lmcast.models import named_tensors, renamed
from lmcast.passes.adapt import module_of
from lmcast.sources import Checkpoint
from lmcast.sources.lora import Adapter, Factors, open_adapter


def read_adapters(
    paths: Mapping[str, Path], checkpoint: Checkpoint, graphs: Iterable[Graph]
) -> list[dict[str, Factors]]:
    """Each one's factors, under the names that the graphs have for the modules."""
    if not paths:
        return []
    model = _Modules(checkpoint, graphs)
    return [model.fit(open_adapter(name, path)) for name, path in paths.items()]


class _Modules:
    def __init__(self, checkpoint: Checkpoint, graphs: Iterable[Graph]) -> None:
        self._checkpoint, self._stored = checkpoint, named_tensors(checkpoint) or {}
        self._shapes: dict[str, tuple[int, int, bool]] = {}  # outputs, inputs, and if a table
        self._weights: dict[str, Stored] = {}
        self._constants: list[str] = []
        for graph in graphs:
            self._constants += graph.constants
            for use in (
                tensor for tensor in graph.tensors if isinstance(tensor.op, Embed | Matmul)
            ):
                (module, outputs), is_table = module_of(use), isinstance(use.op, Embed)
                self._weights[module] = stored = matrix_of(use).stored
                shape = outputs.stop, stored.shape[not is_table], is_table
                self._shapes[module] = max(shape, self._shapes.get(module, shape))

    def fit(self, adapter: Adapter) -> dict[str, Factors]:
        modules = renamed(self._checkpoint, adapter.modules)
        copies = renamed(self._checkpoint, adapter.copies)
        problems = [self._misfit(*item) for item in modules.items()]
        problems += [self._difference(*item) for item in copies.items()]
        source = self._checkpoint.name
        is_other = bool(adapter.base) and _key(adapter.base) != _key(source)
        if (
            is_other
            and adapter.has_every_layer
            and 0 < (depth := _depth(modules)) < _depth(self._shapes)
        ):
            problems.append(f"it ends after {depth} layers")
        for problem in filter(None, problems):
            made = f"; it was trained on {adapter.base}" * is_other
            raise SourceError(f"the adapter {adapter.name} does not fit {source}: {problem}{made}")
        if is_other:
            message = f"the adapter {adapter.name} was trained on {adapter.base}, not on {source}"
            warnings.warn(message, stacklevel=1)
        return modules

    def _misfit(self, module: str, factors: Factors) -> str | None:
        found = factors.up.shape[0], factors.down.shape[1], factors.is_table
        if (own := self._shapes.get(module)) is None:
            is_used = any(name.startswith(f"{module}.") for name in self._constants)
            if f"{module}.weight" in self._stored and not is_used:
                return None  # it is left out, as a tower may be
            return f"nothing uses its tensors for {module}, which is no matrix of the model"
        if own != found:
            return (
                f"its {module} is {found[0]} × {found[1]}, and the model's is {own[0]} × {own[1]}"
            )
        return None

    def _difference(self, module: str, copy: Stored) -> str | None:
        """Only rounding may set a copy apart from the weights."""
        own = self._weights.get(module)
        if own and own.shape == copy.shape:
            if not self._stored:
                return None
            allowed = 0.25 if isinstance(own.format, Grouped) else 0.005
            pairs = ((own.read(rows), copy.read(rows)) for rows in own.slabs())
            if all(np.linalg.norm(a - b) <= allowed * np.linalg.norm(a) for a, b in pairs):
                return None
        return f"it brings other weights for {module}, and lmcast takes only LoRA's pairs"


def _key(model: str) -> str:
    """The last part of a model's id or path, however it is spelt."""
    model = re.sub(r"[/\\]snapshots[/\\]\w+$", "", model.rstrip("/\\"))  # in the hub's cache
    return re.sub(r"[\W_]", "", re.split(r"[/\\]|--", model)[-1]).lower()


def _depth(modules: Iterable[str]) -> int:
    found = (re.match(r"model\.layers\.(\d+)\.", module) for module in modules)
    return max((int(each[1]) + 1 for each in found if each), default=0)
