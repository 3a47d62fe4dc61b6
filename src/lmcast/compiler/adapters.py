"""Matches `--lora` adapters to a model's modules, and refuses those that were made for another."""

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace

from lmcast.compiler.options import Options
from lmcast.errors import SourceError
from lmcast.families import named_tensors, read_config, renamed
from lmcast.families.layouts import halved
from lmcast.families.registry import TEXT_MODELS
from lmcast.formats import Stored
from lmcast.ir.graph import Graph
from lmcast.ir.ops import Embed, Matmul, matrix_of
from lmcast.passes.adapt import module_of
from lmcast.sources import Checkpoint
from lmcast.sources.identity import is_rounded_copy, is_same_model
from lmcast.sources.lora import Adapter, Factors, open_adapter


def read_adapters(
    options: Options, checkpoint: Checkpoint, graphs: Iterable[Graph]
) -> list[dict[str, Factors]]:
    """Return each adapter's LoRA factors, under the names that the graphs have for the modules."""
    if not options.lora:
        return []
    model = _Modules(checkpoint, graphs)
    adapters = (open_adapter(name, path) for name, path in options.lora.items())
    return [model.fit(adapter, options.lora_base) for adapter in adapters]


class _Modules:
    """The matrices and embedding tables of a model that an adapter may apply to."""

    def __init__(self, checkpoint: Checkpoint, graphs: Iterable[Graph]) -> None:
        self._checkpoint, self._config = checkpoint, read_config(checkpoint)
        self._stored = named_tensors(checkpoint, self._config) or {}
        # For each module: its outputs, its inputs, and whether it is an embedding table.
        self._shapes: dict[str, tuple[int, int, bool]] = {}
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

    def fit(self, adapter: Adapter, other_names: Sequence[str]) -> dict[str, Factors]:
        """Return an adapter's factors by module. Raise SourceError if it is for another model.

        `other_names` are the base models that the user has declared to be this one.
        """
        layout = TEXT_MODELS[self._config.model_type].layout
        modules = renamed(self._checkpoint, self._config, adapter.modules)
        modules = layout.cut_apart(modules, lambda f: [replace(f, up=up) for up in halved(f.up)])
        copies = layout.cut_apart(renamed(self._checkpoint, self._config, adapter.copies), halved)
        problems = [self._misfit(*item) for item in modules.items()]
        problems += [self._difference(*item) for item in copies.items()]
        source = self._checkpoint.name
        is_other = bool(adapter.base) and not is_same_model(self._checkpoint, adapter.base)
        if (
            is_other
            and adapter.has_every_layer
            and 0 < (depth := _depth(modules)) < _depth(self._shapes)
        ):
            problems.append(f"it ends after {depth} layers")
        for problem in filter(None, problems):
            made = f"; it was trained on {adapter.base}" * is_other
            raise SourceError(f"the adapter {adapter.name} does not fit {source}: {problem}{made}")
        if is_other and adapter.base not in other_names:
            raise SourceError(
                f"the adapter {adapter.name} was trained on {adapter.base}, not on {source}; "
                f"if they are one model, say so with --lora-base {shlex.quote(adapter.base)}"
            )
        return modules

    def _misfit(self, module: str, factors: Factors) -> str | None:
        """Return why an adapter's factors do not fit a module, or None if they do."""
        found = factors.up.shape[0], factors.down.shape[1], factors.is_table
        if (expected := self._shapes.get(module)) is None:
            if self._config.routing and re.search(r"\.experts\b|\.kv_b_proj$", module):
                return f"it changes {module}, and lmcast adapts neither experts nor kv_b_proj"
            is_used = any(name.startswith(f"{module}.") for name in self._constants)
            if f"{module}.weight" in self._stored and not is_used:
                return None  # the module is left out of the bundle, as a tower may be
            return f"nothing uses its tensors for {module}, which is no matrix of the model"
        if expected != found:
            outputs, inputs, _ = expected
            return (
                f"its {module} is {found[0]} × {found[1]}, and the model's is {outputs} × {inputs}"
            )
        return None

    def _difference(self, module: str, copy: Stored) -> str | None:
        """Return why an adapter's copy of a module's weights is refused, or None if it is not.

        The copy may differ from the model's weights only by rounding.
        """
        weights = self._weights.get(module)
        if (
            weights
            and weights.shape == copy.shape
            and (not self._stored or is_rounded_copy(weights, copy))
        ):
            return None
        return f"it brings other weights for {module}, and lmcast takes only LoRA's pairs"


def _depth(modules: Iterable[str]) -> int:
    """Return how many text layers there are up to the last one that the modules name."""
    found = (re.match(r"model\.layers\.(\d+)\.", module) for module in modules)
    return max((int(match[1]) + 1 for match in found if match), default=0)
