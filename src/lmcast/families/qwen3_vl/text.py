"""The text model of Qwen3-VL. Its tower's config turns on M-RoPE and the deep-stack features."""

from typing import ClassVar

from lmcast.families import qwen3
from lmcast.families.model import TextModel
from lmcast.nn.config import Size


class Qwen3VlTextConfig(qwen3.Qwen3Config):
    """The `text_config` of a Qwen3-VL, which has no sliding window."""

    max_position_embeddings: Size = 128_000

    default_theta: ClassVar[float] = 500_000.0

    def window(self, layer: int) -> None:
        return None


TEXT = TextModel(("qwen3_vl_text",), Qwen3VlTextConfig, qwen3.build)
