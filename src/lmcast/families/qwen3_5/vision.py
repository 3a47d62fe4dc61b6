"""The multimodal Qwen3.5, which is how its checkpoints are published."""

from lmcast.families.model import VisionModel
from lmcast.families.qwen3_5.text import TEXT

VISION = VisionModel(("qwen3_5", "qwen3_5_moe"), TEXT, tower=None, image_modules=("visual",))
