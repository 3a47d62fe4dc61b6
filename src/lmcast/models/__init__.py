"""From a checkpoint to a graph of plain ops. A family is a file here and a line in `FAMILIES`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from lmcast.errors import SourceError, explain
from lmcast.ir.graph import Graph
from lmcast.ir.tensor import Tensor
from lmcast.models.config import Config
from lmcast.models.layers import Network, Paging
from lmcast.models.llama import LlamaConfig, llama
from lmcast.models.weights import Weights
from lmcast.sources import Checkpoint


@dataclass(frozen=True)
class Family:
    config: type[Config]
    logits: Callable[[Network, Any], Tensor]


FAMILIES = {"llama": Family(LlamaConfig, llama)}


def read_config(fields: Mapping[str, Any]) -> Config:
    name = fields.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        found = f"the model family {name!r} is not supported" if name else "model_type is missing"
        raise SourceError(f"in config.json, {found}; lmcast compiles: {', '.join(FAMILIES)}")
    try:
        return FAMILIES[name].config.model_validate(fields)
    except ValidationError as cause:
        raise SourceError(f"in config.json, {explain(cause)}") from cause


def build_graph(checkpoint: Checkpoint, config: Config, paging: Paging) -> Graph:
    weights = Weights(checkpoint.tensors)
    weights.check_layer_count(config.num_hidden_layers)
    logits = FAMILIES[config.model_type].logits(Network(weights, paging), config)
    weights.check_all_used()
    return Graph({"logits": logits})
