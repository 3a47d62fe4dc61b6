"""From a checkpoint to a graph of plain ops. A family is a file here and a line in `FAMILIES`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from lmcast.errors import SourceError, explain
from lmcast.ir.graph import Graph
from lmcast.ir.tensor import Tensor
from lmcast.models import gemma3, gemma4, lfm2, llama, mistral, multimodal, phi3, qwen
from lmcast.models.config import Config
from lmcast.models.layers import Network
from lmcast.models.state import Limits
from lmcast.models.weights import Weights
from lmcast.sources import Checkpoint


@dataclass(frozen=True)
class Family:
    config: type[Config]
    logits: Callable[[Network, Any], Tensor]


FAMILIES = {
    "gemma3_text": Family(gemma3.Gemma3Config, gemma3.gemma3),
    "gemma4_text": Family(gemma4.Gemma4Config, gemma4.gemma4),
    "lfm2": Family(lfm2.Lfm2Config, lfm2.lfm2),
    "llama": Family(llama.LlamaConfig, llama.llama),
    "ministral": Family(mistral.MistralConfig, llama.llama),
    "mistral": Family(mistral.MistralConfig, llama.llama),
    "phi3": Family(phi3.Phi3Config, phi3.phi3),
    "qwen2": Family(qwen.Qwen2Config, qwen.qwen2),
    "qwen3": Family(qwen.Qwen3Config, qwen.qwen3),
}

# The fields in which configs count their experts.
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")


def read_config(fields: Mapping[str, Any]) -> Config:
    _refuse_experts(fields)
    if fields.get("quantization_config") is not None:
        raise SourceError(
            "in config.json, quantization_config is not supported; use the unquantised checkpoint"
        )
    name = fields.get("model_type")
    known = sorted([*FAMILIES, *multimodal.TEXT_MODELS])
    if name not in known:
        found = f"the model family {name!r} is not supported" if name else "model_type is missing"
        raise SourceError(f"in config.json, {found}; lmcast compiles: {', '.join(known)}")
    if name in multimodal.TEXT_MODELS:
        return read_config(multimodal.text_config(fields))
    try:
        return FAMILIES[str(name)].config.model_validate(fields)
    except ValidationError as cause:
        raise SourceError(f"in config.json, {explain(cause)}") from cause


def build_graph(checkpoint: Checkpoint, config: Config, limits: Limits) -> Graph:
    stored = checkpoint.tensors
    if stored is not None and checkpoint.config["model_type"] in multimodal.TEXT_MODELS:
        stored = multimodal.text_tensors(stored)
    weights = Weights(stored)
    weights.check_layer_count(config.num_hidden_layers)
    logits = FAMILIES[config.model_type].logits(Network(weights, limits), config)
    weights.check_all_used()
    return Graph({"logits": logits})


def _refuse_experts(fields: Mapping[str, Any]) -> None:
    counts = {name: fields[name] for name in _EXPERTS if isinstance(fields.get(name), int)}
    signs = {name: count for name, count in counts.items() if count > 1}
    if fields.get("enable_moe_block") is not None:
        signs = {"enable_moe_block": "true"} if fields["enable_moe_block"] else {}
    for name, value in signs.items():
        raise SourceError(
            f"this is a mixture-of-experts model ({name} is {value}), "
            "and lmcast compiles only dense ones"
        )
