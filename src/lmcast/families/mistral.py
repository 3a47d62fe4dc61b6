"""Mistral and Ministral, which have Llama's layers with a sliding window on all or some of them."""

from typing import ClassVar

from lmcast.families import llama
from lmcast.families.model import TextModel
from lmcast.nn.config import AttentionType, Count, Size, Sizes, sliding_window_of
from lmcast.sources.onnx.mapping import GenAiMapping
from lmcast.sources.tokenizer.classes import AutoTokenizerRule


class MistralConfig(llama.LlamaConfig):
    """The config of a Mistral. Without `layer_types`, every layer has the window."""

    num_key_value_heads: Count | None = 8
    max_position_embeddings: Size = 131_072
    sliding_window: Size | None = 4096
    layer_types: list[AttentionType] | None = None

    default_sizes: ClassVar[Sizes] = Sizes(32_000, 4096, 14_336, 32, 32)

    def window(self, layer: int) -> int | None:
        if self.layer_types is None:
            return self.sliding_window
        return sliding_window_of(self.layer_types[layer], self.sliding_window)


# GGUF has no architecture for Mistral, and stores it as a Llama.
TEXT = TextModel(
    ("mistral", "ministral"),
    MistralConfig,
    llama.build,
    llama.GGUF,
    GenAiMapping(),
    AutoTokenizerRule(is_forced=True),
)
