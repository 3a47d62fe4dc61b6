"""Qwen2 and 2.5, which have biases on Q, K and V, and perhaps a sliding window on later layers."""

from typing import ClassVar

from lmcast.families import gguf
from lmcast.families.model import TextModel
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import (
    Activation,
    AttentionType,
    Config,
    Count,
    Size,
    Sizes,
    sliding_window_of,
)
from lmcast.nn.decoder import attention_block, decoder, mlp_block
from lmcast.nn.network import Network
from lmcast.sources.onnx.mapping import GenAiMapping
from lmcast.sources.tokenizer.classes import AutoTokenizerRule


class Qwen2Config(Config):
    """The config of a Qwen2."""

    num_key_value_heads: Count | None = 32
    max_position_embeddings: Size = 32_768
    hidden_act: Activation = "silu"
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28  # the index of the first sliding layer
    layer_types: list[AttentionType] | None = None

    default_sizes: ClassVar[Sizes] = Sizes(151_936, 4096, 22_016, 32, 32)

    def window(self, layer: int) -> int | None:
        window = self.sliding_window if self.use_sliding_window else None
        if self.layer_types is None:
            return window if layer >= self.max_window_layers else None
        return sliding_window_of(self.layer_types[layer], window)


def build(net: Network, config: Qwen2Config) -> Tensor:
    attention = attention_block(net, config, bias=True)
    return decoder(net, config, attention, mlp_block(net, config, config.hidden_act))


def _switch_window_on(keys: gguf.TextKeys, fields: gguf.Values) -> gguf.Values:
    """Return the field without which the config would ignore a GGUF file's sliding window."""
    return {"use_sliding_window": bool(fields["sliding_window"])}


def _genai_fields(tensors: object, fields: gguf.Values) -> gguf.Values:
    """Return the fields that make every layer slide, unless the graph gave `layer_types`."""
    return {"use_sliding_window": bool(fields["sliding_window"]), "max_window_layers": 0}


WINDOW_KEYS = gguf.SlidingWindow(), gguf.Rule(read=_switch_window_on)

GGUF = gguf.GgufMapping("qwen2", keys=(gguf.HEADS_FILL_WIDTH, *WINDOW_KEYS), has_biases=True)
GENAI = GenAiMapping(fields=_genai_fields)

_TOKENIZER = AutoTokenizerRule("Qwen2Tokenizer", is_forced=True)

TEXT = TextModel(("qwen2",), Qwen2Config, build, GGUF, GENAI, _TOKENIZER)
