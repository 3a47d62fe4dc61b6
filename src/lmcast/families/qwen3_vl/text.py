"""The text model of Qwen3-VL. Its tower's config turns on M-RoPE and the deep-stack features."""

from typing import ClassVar

from lmcast.families import gguf, qwen3
from lmcast.families.model import TextModel
from lmcast.nn.config import Size
from lmcast.nn.rope import MropeSection

# For a config that states none.
MROPE_SECTION: MropeSection = 24, 20, 20


class Qwen3VlTextConfig(qwen3.Qwen3Config):
    """The `text_config` of a Qwen3-VL, which has no sliding window."""

    max_position_embeddings: Size = 128_000

    default_theta: ClassVar[float] = 500_000.0

    def window(self, layer: int) -> None:
        return None


# The file is read as a Qwen3, which `transformers` can also run without the tower.
GGUF = gguf.GgufMapping("qwen3vl", "qwen3", rope=gguf.Rope(mrope_section=MROPE_SECTION))

TEXT = TextModel(("qwen3_vl_text",), Qwen3VlTextConfig, qwen3.build, GGUF)
