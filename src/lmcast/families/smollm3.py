"""SmolLM3, which has Llama's layers, but leaves RoPE out of some of them."""

from typing import ClassVar

from lmcast.families import gguf, llama
from lmcast.families.model import TextModel
from lmcast.nn.config import AttentionType, Count, Size, Sizes, sliding_window_of


class SmolLM3Config(llama.LlamaConfig):
    """The config of a SmolLM3. Without `layer_types`, only the layers without RoPE may slide."""

    num_key_value_heads: Count | None = 4
    max_position_embeddings: Size = 32_768
    tie_word_embeddings: bool = True
    use_sliding_window: bool = False
    layer_types: list[AttentionType] | None = None
    no_rope_layers: list[bool] | None = None  # despite its name, true for a layer that has RoPE
    no_rope_layer_interval: Size = 4
    default_theta = 2e6

    default_sizes: ClassVar[Sizes] = Sizes(128_256, 2048, 11_008, 36, 16)

    def has_rope(self, layer: int) -> bool:
        if self.no_rope_layers is None:
            return (layer + 1) % self.no_rope_layer_interval != 0
        if len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers lists fewer layers than num_hidden_layers")
        return self.no_rope_layers[layer]

    def window(self, layer: int) -> int | None:
        slides = not self.has_rope(layer) and self.use_sliding_window
        if self.layer_types is None:
            return self.sliding_window if slides else None
        return sliding_window_of(self.layer_types[layer], self.sliding_window)


def _read_pattern(keys: gguf.TextKeys, fields: gguf.Values) -> gguf.Values:
    """Read which layers have RoPE. llama.cpp ignores this key, but its converter writes it."""
    key = "attention.rope_pattern"
    return {"no_rope_layers": keys.by_layer(key)} if keys.has(key) else {}


def _check_pattern(config: SmolLM3Config, export: gguf.Export) -> gguf.Values:
    if any(config.has_rope(i) != (i % 4 != 3) for i in range(config.num_hidden_layers)):
        export.refuse("leaves RoPE out of every fourth layer, and of no other")
    return {}


_KEYS = gguf.TensorFlag("mlp_bias", "ffn_down.bias"), gguf.Rule(_read_pattern, _check_pattern)
GGUF = gguf.GgufMapping("smollm3", keys=_KEYS, transforms=(gguf.INTERLEAVED_ROPE,))

TEXT = TextModel(("smollm3",), SmolLM3Config, llama.build, GGUF)
