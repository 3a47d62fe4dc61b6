"""The GGUF mapping of a text model, with the defaults that Llama-like families share."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lmcast.families.gguf.keys import Export, Key, KeyRule, TextKeys, Values
from lmcast.families.gguf.rope import FACTOR_TENSORS, Rope
from lmcast.families.gguf.rules import SIZES, WINDOW_KEY, DraftLayers, FixedActivation
from lmcast.families.gguf.tensor_names import DECODER_NAMES, Names
from lmcast.families.gguf.transforms import Transform, tensor_to_gguf, tensors_from_gguf
from lmcast.families.gguf.variants import with_qkv_as_in_family, with_scales_folded
from lmcast.formats import Stored
from lmcast.nn.config import Config
from lmcast.sources.gguf.file import File
from lmcast.sources.gguf.vocabulary import TokenizerQuirks


@dataclass(frozen=True)
class GgufMapping:
    """How GGUF stores a family's text model. A family declares only what differs from the defaults.

    The defaults cover the model's sizes, the norms' epsilon, RoPE, a SiLU activation, and the names
    of a pre-norm decoder's tensors.
    """

    architecture: str  # the value of `general.architecture`
    model_type: str | None = None  # for config.json, if it differs from the architecture

    # The three parts of the mapping.
    keys: tuple[KeyRule, ...] = ()  # applied in order, after the default rules
    names: Names = field(default_factory=Names)  # these take precedence over the default names
    transforms: tuple[Transform, ...] = ()  # applied in order to export, and in reverse to read

    # Three of the default rules, which a family may replace.
    epsilon: KeyRule = field(default=Key("attention.layer_norm_rms_epsilon", "rms_norm_eps", float))
    rope: KeyRule = field(default_factory=Rope)
    activation: KeyRule = field(default=FixedActivation("hidden_act", "silu"))

    has_biases: bool = False  # whether llama.cpp loads biases. If not, none can be exported
    can_export: bool = True  # False if llama.cpp does not have the architecture
    correct: Callable[[File], File] | None = None  # evens out what converters do differently
    # If files may end in multi-token-prediction layers, the config's field that counts them. Their
    # tensors are read as `mtp.layers.0` and so on, and an export leaves them out.
    draft_layers: str | None = None
    other_architectures: tuple[str, ...] = ()  # whose files this mapping reads too
    # Takes a config, and gives the mapping that exports it, if the names or the architecture vary.
    for_export: Callable[[Any], "GgufMapping"] | None = None
    tokenizer: TokenizerQuirks = field(default_factory=TokenizerQuirks)

    def corrected(self, file: File) -> File:
        """Return the file in the usual layout, with the known mistakes of converters put right."""
        file = with_scales_folded(self.correct(file) if self.correct else file, self._all_names)
        return with_qkv_as_in_family(file, self._all_names)

    def read_config(self, file: File) -> Values:
        """Return the fields of the model's config.json, or raise SourceError."""
        keys, fields = TextKeys(file), {"model_type": self.model_type or self.architecture}
        for rule in self._rules:
            fields |= rule.read(keys, fields)
        _refuse_other_kinds_of_model(keys)
        _refuse_ignored_keys(keys)
        return fields

    def write_config(self, config: Config, context: int | None) -> Export:
        """Return the keys of a file for sequences up to `context`, or up to the model's own limit.

        Raises UsageError if llama.cpp cannot run the model.
        """
        context = context or config.rope_parameters.context
        export = Export(self.architecture, f"{self.architecture}.", context)
        for rule in self._rules:
            export.keys |= rule.write(config, export)
        has_window = any(map(config.window, range(config.num_hidden_layers)))
        if has_window and WINDOW_KEY not in export.keys:
            export.refuse("has no sliding window")
        return export

    def read_tensors(
        self, tensors: Mapping[str, Stored], config: Mapping[str, Any]
    ) -> dict[str, Stored]:
        """Return a file's weights with the names and the layout that `transformers` gives them."""
        weights = {name: tensor for name, tensor in tensors.items() if name not in FACTOR_TENSORS}
        found = tensors_from_gguf(weights, self._all_names, self.transforms, dict(config))
        first, count = config["num_hidden_layers"], config.get(self.draft_layers or "", 0)
        return {_as_draft(name, range(first, first + count)): t for name, t in found.items()}

    def gguf_name(self, name: str) -> str | None:
        """Return the GGUF name of a checkpoint's tensor, or None if llama.cpp would not load it."""
        is_loaded = self.has_biases or not name.endswith(".bias")
        return self._all_names.to_gguf(name) if is_loaded else None

    def write_tensor(self, name: str, tensor: Stored, config: Config, from_graph: bool) -> Stored:
        """Return a tensor as GGUF stores it under `name`.

        `from_graph` says that the values are those of the model's graph, and not the checkpoint's.
        """
        transforms = [t for t in self.transforms if not (from_graph and t.is_in_graph)]
        return tensor_to_gguf(name, tensor, transforms, config)

    @property
    def _rules(self) -> tuple[KeyRule, ...]:
        drafts = [DraftLayers(self.draft_layers)] if self.draft_layers else []
        return SIZES, *drafts, self.epsilon, self.activation, self.rope, *self.keys

    @cached_property
    def _all_names(self) -> Names:
        return self.names + DECODER_NAMES


def _as_draft(name: str, drafts: range) -> str:
    """Return a tensor's name, which moves under `mtp.layers` if its layer is one of the drafts."""
    found = re.fullmatch(r"(?:model\.layers|blk)\.(\d{1,4})\.(.+)", name)
    if found and int(found[1]) in drafts:
        return f"mtp.layers.{drafts.index(int(found[1]))}.{found[2]}"
    return name


def _refuse_other_kinds_of_model(keys: TextKeys) -> None:
    if "attention.causal" not in keys.used and not keys.integer("attention.causal", True):
        keys.fail(f"attention is not causal, which is not supported in a {keys.file.architecture}")
    if "prism.hadamard.version" in keys.file.metadata:
        keys.fail("the weights are under a Hadamard transform, which is not supported")


def _refuse_ignored_keys(keys: TextKeys) -> None:
    """Raise SourceError for a key that would change the model's results, if no rule has read it."""
    neutral_values = {
        "attention.scale": keys.head_size**-0.5,
        "attention.clamp_kqv": 0,
        "attention.max_alibi_bias": 0,
        "attention.temperature_scale": 0,
        WINDOW_KEY: 0,
        "embedding_scale": 1,
        "expert_weights_scale": 1,
        "logit_scale": 1,
        "nextn_predict_layers": 0,
        "residual_scale": 1,
    }
    for key, neutral in neutral_values.items():
        found = key not in keys.used and keys.number(key, 0)
        if found and not math.isclose(found, neutral, rel_tol=1e-5):
            keys.fail(f"{key} is {found:g}, which {keys.file.architecture} does not have")
