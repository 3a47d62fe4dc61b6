"""What a family's module exports: a `TextModel` as `TEXT`, a `VisionModel` as `VISION`, or both."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lmcast.families.gguf import GgufMapping
from lmcast.families.gguf.tower import TowerMapping
from lmcast.families.layouts import TensorLayout
from lmcast.formats import Array
from lmcast.images.tiler import Layout, Tiler
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import Config
from lmcast.nn.network import Network
from lmcast.nn.vision_config import VisionConfig
from lmcast.sources.onnx.mapping import GenAiMapping
from lmcast.sources.tokenizer.classes import AutoTokenizerRule, AutoTokenizerRules


@dataclass(frozen=True)
class TextModel:
    """A family's decoder: its config, the function that builds its graph, and its file formats."""

    model_types: tuple[str, ...]  # the values of `model_type` in config.json, the usual one first
    config: type[Config]
    build: Callable[[Network, Any], Tensor]  # takes an instance of `config`, and gives the logits
    gguf: GgufMapping | None = None  # None if it can be neither read from GGUF nor exported to it
    genai: GenAiMapping | None = None  # None if it cannot be read from ONNX Runtime GenAI's folders
    tokenizer: AutoTokenizerRule = field(default_factory=AutoTokenizerRule)
    layout: TensorLayout = field(default_factory=TensorLayout)
    # Takes the config and a tensor's name, and gives that name as `nn.draft_head` has it if the
    # tensor belongs to a draft head.
    draft_name: Callable[[Any, str], str] = lambda config, name: name
    task_heads: tuple[str, ...] = ()  # the top-level modules that only some tasks use


class TiledPrompt(NamedTuple):
    """A prompt whose images have been cut into tiles."""

    ids: list[int]
    placeholder: int  # the id of the token that stands for a part of an image
    layouts: Sequence[Layout]  # of each image
    tiles: Sequence[Sequence[Array]]  # of each image, as `Tiler.tiles` gives them

    @property
    def all_tiles(self) -> list[Array]:
        return [tile for tiles in self.tiles for tile in tiles]

    @property
    def token_types(self) -> Array:
        """A batch of one sequence, with 1 for each token of an image and 0 for the others."""
        return np.asarray(np.array([self.ids]) == self.placeholder, int)


@dataclass(frozen=True)
class ImageTower:
    """A family's image tower: its config, which builds its graph, and its image processor."""

    config: type[VisionConfig]
    tiler: type[Tiler]
    # Takes an instance of `tiler`, and gives the keyword arguments with which the model in
    # `transformers` takes a prompt's images. `lmcast verify` uses it.
    reference_inputs: Callable[[Any, TiledPrompt], dict[str, Any]]
    gguf: TowerMapping | None = None


@dataclass(frozen=True)
class VisionModel:
    """A family of multimodal models, whose configs have a `text_config` and a `vision_config`."""

    model_types: tuple[str, ...]
    text_model: TextModel  # the one that is used if `text_config` has no `model_type`
    tower: ImageTower | None  # None if lmcast compiles only the text model
    image_modules: tuple[str, ...]  # the top-level modules of the tower and its projector
    unused_modules: tuple[str, ...] = ()  # those that are never compiled, such as an audio tower
    tied: bool = False  # the default of `tie_word_embeddings`, which the outer config decides
    # The tokenizer rule of each of the `model_types` that does not have the default one.
    tokenizers: AutoTokenizerRules = field(default_factory=dict)

    @property
    def towers(self) -> tuple[str, ...]:
        """All the top-level modules beside the text model."""
        return self.image_modules + self.unused_modules
