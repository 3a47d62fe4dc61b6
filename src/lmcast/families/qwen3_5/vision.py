"""The image tower of Qwen3.5, which is that of Qwen3-VL without the deep-stack features."""

from dataclasses import replace
from typing import ClassVar

from lmcast.families.model import VisionModel
from lmcast.families.qwen3_5.text import TEXT
from lmcast.families.qwen3_vl import mmproj
from lmcast.families.qwen3_vl.vision import TOWER, Qwen3VlConfig, Qwen3VlEncoder
from lmcast.nn.rope import MropeSection
from lmcast.nn.vision_config import image_token_field
from lmcast.sources.tokenizer.classes import AutoTokenizerRule


class Qwen35Encoder(Qwen3VlEncoder):
    """The `vision_config` of a Qwen3.5."""

    deepstack_visual_indexes: tuple[()] = ()


class Qwen35VisionConfig(Qwen3VlConfig):
    """The outer config of a Qwen3.5."""

    image_token_id: int = image_token_field(248_056)
    vision_config: Qwen35Encoder

    default_mrope_section: ClassVar[MropeSection] = 11, 11, 10


GGUF = replace(mmproj.GGUF, model_types={"qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe"})

VISION = VisionModel(
    ("qwen3_5",),
    TEXT,
    replace(TOWER, config=Qwen35VisionConfig, gguf=GGUF),
    image_modules=("visual",),
    tokenizers={"qwen3_5": AutoTokenizerRule("Qwen3_5Tokenizer", is_forced=True)},
)
