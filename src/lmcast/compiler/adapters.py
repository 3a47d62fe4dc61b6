"""Matches `--lora` adapters to a model's modules, and refuses those that were made for another."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from lmcast.cache import key_of
from lmcast.compiler.options import Options
from lmcast.errors import SourceError
from lmcast.families import named_tensors, read_config
from lmcast.families.adapters import depth_of, halved_factors, renamed_adapter
from lmcast.families.layouts import halved
from lmcast.families.registry import TEXT_MODELS, VISION_MODELS
from lmcast.formats import Stored
from lmcast.ir.graph import Graph
from lmcast.ir.ops import Embed, Matmul, matrix_of
from lmcast.passes.adapt import module_of
from lmcast.passes.rotate import rotated_matrix
from lmcast.quantise.rescaling import rescaled_matrix
from lmcast.sources import Checkpoint
from lmcast.sources.identity import is_rounded_copy, is_same_model
from lmcast.sources.lora import Adapter, Factors, open_adapter

_MERGE_IT = "; give its folder as the model, and lmcast merges it"


@dataclass(frozen=True)
class Unmerged:
    """An adapter that requests can select, with its factors under the graphs' names."""

    digest: str  # of its files
    modules: Mapping[str, Factors]


def read_adapters(
    options: Options,
    checkpoint: Checkpoint,
    graphs: Collection[Graph],
    held: Mapping[str, Unmerged],
) -> dict[str, Unmerged]:
    """Return the `--lora` adapters by name, without those that the weights hold already."""
    opened = {name: open_adapter(name, path) for name, path in options.lora.items()}
    digests = {name: key_of([file.digest for file in a.files]) for name, a in opened.items()}
    if not (new := [n for n in opened if n not in held or held[n].digest != digests[n]]):
        return {}
    model = _Modules(checkpoint, graphs)
    return {n: Unmerged(digests[n], model.fit(n, opened[n], options.lora_base)) for n in new}


class _Modules:
    """The matrices and embedding tables of a model that an adapter may apply to."""

    def __init__(self, checkpoint: Checkpoint, graphs: Collection[Graph]) -> None:
        self._checkpoint, self._config = checkpoint, read_config(checkpoint)
        self._stored = named_tensors(checkpoint, self._config) or {}
        # For each module: its outputs, its inputs, and whether it is an embedding table.
        self._shapes: dict[str, tuple[int, int, bool]] = {}
        self._matrices: dict[str, str] = {}  # the name of each module's constant
        self._constants = {n: op for graph in graphs for n, op in graph.constants.items()}
        for graph in graphs:
            for use in (t for t in graph.tensors if isinstance(t.op, Embed | Matmul)):
                (module, outputs), is_table = module_of(use), isinstance(use.op, Embed)
                self._matrices[module] = matrix_of(use).name
                shape = outputs.stop, matrix_of(use).stored.shape[not is_table], is_table
                self._shapes[module] = max(shape, self._shapes.get(module, shape))

    def fit(self, name: str, adapter: Adapter, other_names: Sequence[str]) -> dict[str, Factors]:
        """Return an adapter's factors by module. Raise SourceError if it is for another model.

        `other_names` are the base models that the user has declared to be this one.
        """
        if reason := adapter.beyond_plain_lora:
            raise SourceError(f"the adapter {name} cannot be used with --lora: {reason}{_MERGE_IT}")
        layout = TEXT_MODELS[self._config.model_type].layout
        adapter = renamed_adapter(adapter, self._checkpoint, self._config)
        modules = layout.cut_apart(adapter.modules, halved_factors)
        copies = layout.cut_apart(adapter.saved, halved)
        problems = [self._difference(*item) for item in copies.items()]
        problems += [self._misfit(*item) for item in modules.items()]
        source, base = self._checkpoint.name, adapter.config.base_model_name_or_path
        is_other = bool(base) and not is_same_model(self._checkpoint, base)
        if (
            is_other
            and adapter.config.has_every_layer
            and 0 < (depth := depth_of(modules)) < depth_of(self._shapes)
        ):
            problems.append(f"it ends after {depth} layers")
        used = {module: factors for module, factors in modules.items() if module in self._shapes}
        if not used:
            problems.append("it changes none of the modules that are compiled")
        for problem in filter(None, problems):
            made = f"; it was trained on {base}" * is_other
            raise SourceError(f"the adapter {name} does not fit {source}: {problem}{made}")
        if is_other and base not in other_names:
            raise SourceError(
                f"the adapter {name} was trained on {base}, not on {source}; "
                f"if they are one model, say so with --lora-base {shlex.quote(base)}"
            )
        return used

    def _misfit(self, module: str, factors: Factors) -> str | None:
        """Return why an adapter's factors do not fit a module, or None if they do."""
        found = factors.up.shape[0], factors.down.shape[1], factors.is_table
        if (expected := self._shapes.get(module)) is None:
            if self._config.routing and re.search(r"\.experts\b|\.kv_b_proj$", module):
                return f"it changes {module}, and --lora adapts no stack of matrices{_MERGE_IT}"
            if self._is_left_out(module):
                return None
            return f"nothing uses its tensors for {module}, which is no matrix of the model"
        if expected != found:
            outputs, inputs, _ = expected
            return (
                f"its {module} is {found[0]} × {found[1]}, and the model's is {outputs} × {inputs}"
            )
        return None

    def _is_left_out(self, module: str) -> bool:
        """Return whether a module is the source's but not the bundle's, as a tower's may be."""
        if any(name.startswith(f"{module}.") for name in self._constants):
            return False
        if self._stored:
            return f"{module}.weight" in self._stored
        model = VISION_MODELS.get(self._checkpoint.config["model_type"])
        optional = TEXT_MODELS[self._config.model_type].task_heads + (model.towers if model else ())
        return any(f"{module}.".startswith(f"{name}.") for name in optional)

    def _difference(self, name: str, copy: Stored) -> str | None:
        """Return why an adapter's copy of a tensor is refused, or None if it is not.

        The copy may differ from the model's weights only by rounding.
        """
        module, quantised = name.removesuffix(".weight"), self._checkpoint.quantised
        if (matrix := self._matrices.get(module)) and (
            self._constants[matrix].stored.shape == copy.shape
        ):
            if quantised:
                contents = quantised.index.contents
                expected = rescaled_matrix(matrix, copy, contents.rescalings)
                if contents.constants[matrix].rotated:
                    expected = rotated_matrix(expected)
                is_same = is_rounded_copy(quantised.constants[matrix], expected)
            else:
                is_same = not self._stored or is_rounded_copy(self._constants[matrix].stored, copy)
            if is_same:
                return None
        return f"it brings other weights for {module}{_MERGE_IT}"
