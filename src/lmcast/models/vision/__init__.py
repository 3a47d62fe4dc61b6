"""Image towers. A family is a file here and a line in `TOWERS`."""

from lmcast.models.vision.config import VisionConfig
from lmcast.models.vision.gemma4 import Gemma4VisionConfig
from lmcast.models.vision.idefics3 import Idefics3Config
from lmcast.models.vision.lfm2 import Lfm2VlConfig
from lmcast.models.vision.mllama import MllamaConfig

TOWERS: dict[str, type[VisionConfig]] = {
    "gemma4": Gemma4VisionConfig,
    "idefics3": Idefics3Config,
    "lfm2-vl": Lfm2VlConfig,
    "lfm2_vl": Lfm2VlConfig,
    "mllama": MllamaConfig,
    "smolvlm": Idefics3Config,
}
