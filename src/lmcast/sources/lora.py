"""Reads an adapter as PEFT saves it: LoRA's low-rank matrices, and what was trained beside them."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError

from lmcast.errors import SourceError, explain
from lmcast.formats import Stored
from lmcast.sources.file import SourceFile
from lmcast.sources.folder import Folder
from lmcast.sources.safetensors import TensorView, open_safetensors

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
PICKLE_FILE = "adapter_model.bin"

# PEFT's settings for variants of LoRA that compute something else, and are refused.
_VARIANTS = (
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
)

# The accepted ways to initialise an adapter. The others change the base model's weights too.
_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")

_PREFIX = "base_model.model."

# With `target_parameters`, PEFT wraps a layer's experts once for each of their stacks of matrices.
_EXPERTS = re.compile(r"(.+\.experts)(\.base_layer)*")

# A tensor's name is a module's, and then one of these endings, which say what it is.
_ENDINGS = {
    "down": r"lora_A(?:\.default)?(?:\.weight)?",
    "up": r"lora_B(?:\.default)?(?:\.weight)?",
    "table_down": r"lora_embedding_A(?:\.default)?(?:\.weight)?",
    "table_up": r"lora_embedding_B(?:\.default)?(?:\.weight)?",
    "bias": r"lora_B(?:\.default)?\.bias",
    "magnitudes": r"lora_magnitude_vector(?:\.default)?(?:\.weight)?",
    "rows": r"(?:token_adapter\.)?trainable_tokens_delta(?:\.default)?",
    # If the vocabulary was resized, a module in `modules_to_save` is saved twice more.
    "spare": r"(?:original_module|modules_to_save)\.\w+",
    "saved": r"(?:token_adapter\.)?(?:base_layer\.)?(?P<parameter>\w+)",
}
_TENSOR = re.compile(
    rf"(?P<module>.+?)\.(?:{'|'.join(f'(?P<{kind}>{end})' for kind, end in _ENDINGS.items())})"
)


class AdapterConfig(BaseModel):
    """The fields of `adapter_config.json` that lmcast uses."""

    model_config = ConfigDict(allow_inf_nan=False)

    lora_alpha: float = 8
    alpha_pattern: dict[re.Pattern[str], float] = {}
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    base_model_name_or_path: str = ""
    revision: str | None = None  # of the base model
    peft_version: str = "0"
    layers_to_transform: int | list[int] | None = None
    target_modules: str | list[str] = []
    modules_to_save: list[str] = []
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] = []

    @property
    def has_every_layer(self) -> bool:
        """Whether the adapter targets every layer of its base model."""
        picks_layers = re.search(r"layers\W+\d", str(self.target_modules))
        return self.layers_to_transform is None and not picks_layers

    def was_trained_whole(self, module: str) -> bool:
        """Return whether a module is in `modules_to_save`, or lies inside one that is.

        PEFT matches the end of a module's name, and saves all that is inside the module.
        """
        return any(f"{name}." in f"{module}." for name in self.modules_to_save)

    def scale(self, module: str, rank: int) -> float:
        """Return the factor on a module's update: alpha ÷ rank, or alpha ÷ √rank for rsLoRA."""
        patterns = self.alpha_pattern.items()
        alphas = (a for key, a in patterns if re.fullmatch(rf"(.*\.)?({key.pattern})", module))
        return next(alphas, self.lora_alpha) / float(rank**0.5 if self.use_rslora else rank)

    def trained_tokens(self, module: str) -> list[int]:
        """Return the tokens whose rows were trained in a module. A tied head has its table's."""
        if isinstance(indices := self.trainable_token_indices, list):
            return indices
        own = (ids for name, ids in indices.items() if module.endswith(name))
        return next(own, next(iter(indices.values()), []))


@dataclass(frozen=True)
class Factors:
    """The low-rank update of one module, which adds up × down to its weights.

    For an embedding table (`is_table`), the transpose of that product is added.
    """

    down: Stored  # [rank, inputs]
    up: Stored  # [outputs, rank], already multiplied by the adapter's scale
    is_table: bool
    magnitudes: Stored | None = None  # DoRA's length for each output's weights, after the update
    bias: Stored | None = None  # added to the module's own, and already scaled too


@dataclass(frozen=True)
class TokenRows:
    """The rows that take the place of some tokens' own, in an embedding table or an output head."""

    tokens: Sequence[int]
    rows: Stored


@dataclass(frozen=True)
class Adapter:
    """An adapter's tensors, under the names that the model had when it was trained."""

    config: AdapterConfig
    files: Sequence[SourceFile]
    modules: dict[str, Factors] = field(default_factory=dict)
    # The factors of all of a layer's experts, side by side and not yet scaled.
    stacks: dict[str, Factors] = field(default_factory=dict)
    token_rows: dict[str, TokenRows] = field(default_factory=dict)  # by module
    # By tensor: the modules that were trained whole, and the copies that PEFT keeps of embeddings.
    saved: dict[str, Stored] = field(default_factory=dict)

    @property
    def beyond_plain_lora(self) -> str | None:
        """What the adapter does that only merging can apply, if anything."""
        for name in ("use_dora", "lora_bias", "trainable_token_indices"):
            if getattr(self.config, name):
                return f"it sets {name}"
        if self.stacks:
            return "it changes the experts (target_parameters)"
        for name in self.saved:
            if self.config.was_trained_whole(module := name.rpartition(".")[0]):
                return f"it replaces {module} (modules_to_save)"
            if not name.endswith(".weight"):
                return f"it replaces {name}"
        return None


def holds_adapter(folder: Folder) -> bool:
    return folder.has(CONFIG_FILE) and any(map(folder.has, (WEIGHTS_FILE, PICKLE_FILE)))


def adapter_folder(path: Path) -> Folder:
    """Return the folder of an adapter, given its path or that of one of its files."""
    folder = path.parent if path.name in (CONFIG_FILE, WEIGHTS_FILE) else path
    if not folder.is_dir():
        raise SourceError(f"{folder} is not a folder with {CONFIG_FILE} and {WEIGHTS_FILE}")
    return Folder(folder, str(folder.resolve()))


def open_adapter(name: str, place: Path | Folder) -> Adapter:
    """Open an adapter. If it is unusable, raise a SourceError that calls it `name`."""
    try:
        folder = adapter_folder(place) if isinstance(place, Path) else place
        if folder.has(PICKLE_FILE) and not folder.has(WEIGHTS_FILE):
            raise SourceError(
                f"{PICKLE_FILE} is a pickle, which lmcast never loads; save it as safetensors"
            )
        files = [folder.file(CONFIG_FILE), folder.file(WEIGHTS_FILE)]
        return _with_tensors(Adapter(_config(folder), files), open_safetensors(files[1]))
    except SourceError as cause:
        raise type(cause)(f"the adapter {name} cannot be used: {cause}") from cause


def _config(folder: Folder) -> AdapterConfig:
    """Read an adapter's config, and raise SourceError for a kind that lmcast does not take."""
    fields: dict[str, Any] = {k: v for k, v in folder.json(CONFIG_FILE).items() if v is not None}
    if str(kind := fields.get("peft_type", "LORA")).upper() != "LORA":
        raise SourceError(f"its peft_type is {kind}, and lmcast takes only LORA")
    for name in (name for name in _VARIANTS if fields.get(name)):
        raise SourceError(
            f"it sets {name}, which lmcast does not take; merge it with PEFT's merge_and_unload, "
            "and compile that"
        )
    if (start := fields.get("init_lora_weights", True)) not in _INITIALISATIONS:
        raise SourceError(
            f"its init_lora_weights is {start}, which changes the model's own weights; "
            "have PEFT convert it to plain LoRA"
        )
    try:
        return AdapterConfig.model_validate(fields)
    except ValidationError as cause:
        raise SourceError(f"in {folder.path / CONFIG_FILE}, {explain(cause)}") from cause


def _with_tensors(adapter: Adapter, views: Mapping[str, TensorView]) -> Adapter:
    """Sort a file's tensors into an adapter that has none yet."""
    parts: defaultdict[str, dict[str, TensorView]] = defaultdict(dict)
    for name, view in views.items():
        found = _TENSOR.fullmatch(name.removeprefix(_PREFIX))
        if not found or (found["saved"] and ".lora_" in name):
            raise SourceError(f"it has a tensor that nothing uses: {name}")
        module = found["module"]
        if found["saved"]:
            adapter.saved[f"{module}.{found['parameter']}"] = view.stored()
        elif found["rows"]:
            adapter.token_rows[module] = _token_rows(adapter.config, module, view)
        elif not found["spare"]:
            parts[module][str(found.lastgroup)] = view
    for name, tensors in parts.items():
        is_stack = bool(_EXPERTS.fullmatch(name))
        factors = _factors(adapter.config, name, tensors, is_stack)
        (adapter.stacks if is_stack else adapter.modules)[name] = factors
    if not (parts or adapter.token_rows or adapter.config.modules_to_save) or not views:
        raise SourceError("it has no LoRA tensors")
    return adapter


def _token_rows(config: AdapterConfig, module: str, view: TensorView) -> TokenRows:
    tokens = config.trained_tokens(module)
    if len(view.shape) != 2 or view.shape[0] != len(tokens):
        raise SourceError(
            f"its trainable_token_indices lists {len(tokens)} tokens, and {view.name} has the "
            f"shape {list(view.shape)}"
        )
    return TokenRows(tokens, view.stored())


def _factors(
    config: AdapterConfig, module: str, parts: Mapping[str, TensorView], is_stack: bool
) -> Factors:
    """Return a module's update. The factors of a convolution become matrices."""
    is_table = "table_down" in parts
    down, up = (parts.get("table_" * is_table + side) for side in ("down", "up"))
    if not (down and up and min(len(down.shape), len(up.shape)) > 1) or not (
        0 < (rank := down.shape[0]) == up.flattened(1).shape[1]
    ):
        raise SourceError(f"its lora_A and lora_B of {module} are not a pair of matrices")
    vectors = {}
    for kind, flag in (("magnitudes", "use_dora"), ("bias", "lora_bias")):
        if (kind in parts) != getattr(config, flag):
            raise SourceError(f"its tensors for {module} do not agree with {flag} in its config")
        if kind in parts:
            if (vector := parts[kind].flattened(0)).shape[1] != up.shape[0]:
                raise SourceError(f"{vector.name} should have {up.shape[0]} values")
            vectors[kind] = vector.reshaped(up.shape[0]).stored()
    scaled = partial(np.multiply, 1 if is_stack else config.scale(module, rank))
    return Factors(
        down.flattened(1).stored(),
        up.flattened(1).stored().changed(scaled),
        is_table,
        vectors.get("magnitudes"),
        vectors["bias"].changed(scaled) if "bias" in vectors else None,
    )
