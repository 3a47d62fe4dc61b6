"""The list of model families, and the tables in which their models are looked up."""

from importlib import import_module

from lmcast.families.model import ImageTower, TextModel, VisionModel
from lmcast.sources.gguf.readers import Readers

# The name of each family's module in this package. Adding a family adds one line here.
FAMILIES = (
    "bert",
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "glm4_moe_lite",
    "gpt_oss",
    "granite",
    "granite_moe",
    "granite_moe_hybrid",
    "idefics3",
    "lfm2",
    "lfm2_moe",
    "llama",
    "ministral3",
    "mistral",
    "mixtral",
    "mllama",
    "nemotron_h",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
    "roberta",
    "smollm3",
    "xlm_roberta",
)

_MODULES = [import_module(f"lmcast.families.{name}") for name in FAMILIES]
_TEXT: list[TextModel] = [module.TEXT for module in _MODULES if hasattr(module, "TEXT")]
_VISION: list[VisionModel] = [module.VISION for module in _MODULES if hasattr(module, "VISION")]

# By the `model_type` in config.json.
TEXT_MODELS = {name: model for model in _TEXT for name in model.model_types}
VISION_MODELS = {name: model for model in _VISION for name in model.model_types}
TOKENIZER_RULES = {name: model.tokenizer for name, model in TEXT_MODELS.items()} | {
    name: rule for model in _VISION for name, rule in model.tokenizers.items()
}

TOWERS: list[ImageTower] = [model.tower for model in _VISION if model.tower]

_TOWER_MAPPINGS = [tower.gguf for tower in TOWERS if tower.gguf]

GGUF_READERS = Readers(
    text={
        name: mapping
        for mapping in (model.gguf for model in _TEXT if model.gguf)
        for name in (mapping.architecture, *mapping.other_architectures)
    },
    towers={(t.projector, text): t for t in _TOWER_MAPPINGS for text in t.model_types},
)

# By the model's `type` in genai_config.json.
GENAI_MAPPINGS = {model.model_types[0]: model.genai for model in _TEXT if model.genai}
