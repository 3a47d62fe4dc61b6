"""The GGUF mapping of an image tower, which llama.cpp keeps in a second file, the mmproj.

A tower's settings lie in three places in `transformers`, so its rules put a prefix before each
field: "model." for the top level of config.json, "encoder." for its `vision_config`, and
"processor." for the image processor's settings.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from lmcast.errors import SourceError, UsageError
from lmcast.families.gguf.keys import Export, Key, KeyRule, Keys, Rule, Values
from lmcast.families.gguf.tensor_names import PLAIN_MLP, QKV, Names, names
from lmcast.families.gguf.transforms import Transform, tensor_to_gguf, tensors_from_gguf
from lmcast.formats import Stored
from lmcast.images.tiler import Tiler
from lmcast.ir.ops import GeluTanh
from lmcast.nn.config import ACTIVATIONS, Activation, Config
from lmcast.nn.vision_config import Encoder, VisionConfig
from lmcast.sources.gguf.file import File
from lmcast.sources.gguf.readers import Multimodal
from lmcast.text.tokenizer import Tokenizer

# Pillow's number for each resampling filter that an mmproj can name.
FILTERS = {"lanczos": 1, "bilinear": 2, "bicubic": 3}

EncoderT = TypeVar("EncoderT", bound=Encoder)
TilerT = TypeVar("TilerT", bound=Tiler)


class TowerKeys(Keys):
    """The keys of an image tower, and the tokenizer of the text model that it goes with."""

    def __init__(self, file: File, tokenizer: Tokenizer | None) -> None:
        super().__init__(file, f"{file.architecture}.vision.")
        self._tokenizer = tokenizer

    def token_id(self, token: str, *substitutes: str) -> int:
        """Return the id of a token that the tower needs. An mmproj file states no ids."""
        for text in (token, *substitutes):
            if self._tokenizer and (id := self._tokenizer.token_id(text)) is not None:
                return id
        raise SourceError(f"{self.file.paths[0]} needs the token {token}, which the model lacks")

    def token_limit(self, key: str, merged: int) -> int:
        """Convert a key's limit in pixels to tokens of `merged`² patches. Return 0 if absent."""
        return self.integer(key, 0) // max(1, self.integer("patch_size") * merged) ** 2


@dataclass(frozen=True)
class TowerSettings(Generic[EncoderT, TilerT]):
    """The validated settings that a tower's rules read when they export it.

    The attributes match the prefixes of the rules' fields, as in "encoder.hidden_size".
    """

    model: VisionConfig
    encoder: EncoderT
    processor: TilerT
    text: Config


@dataclass(frozen=True)
class TowerMapping:
    """How GGUF stores a family's image tower and its projector."""

    projector: str  # the value of `clip.projector_type`
    # For each GGUF architecture that the tower suits, the `model_type` of the whole model.
    model_types: Mapping[str, str]

    # The three parts of the mapping, as in a `GgufMapping`. Only the keys have defaults.
    keys: tuple[KeyRule, ...]
    names: Names
    transforms: tuple[Transform, ...] = ()

    unused: tuple[str, ...] = ()  # the GGUF names of tensors that reading leaves out
    in_model_file: bool = False  # whether the tower may lie in the text model's file
    # Joins or renames the file's tensors where `names` cannot, before those apply. A tower that
    # needs this is not exported.
    regroup: Callable[[dict[str, Stored], Values], dict[str, Stored]] | None = None

    def read(
        self, file: File, architecture: str, text: Values, tokenizer: Tokenizer | None
    ) -> Multimodal:
        """Read the tower in `file`, for a text model of this architecture, config and tokenizer."""
        keys, fields = TowerKeys(file, tokenizer), Values()
        for rule in (*_DEFAULT_RULES, *self.keys):
            fields |= rule.read(keys, fields)
        model, encoder, processor = (
            {name.removeprefix(part): v for name, v in fields.items() if name.startswith(part)}
            for part in ("model.", "encoder.", "processor.")
        )
        config = model | {
            "model_type": self.model_types[architecture],
            "text_config": text,
            "vision_config": encoder,
            "tie_word_embeddings": text["tie_word_embeddings"],
        }
        stored = {name: tensor for name, tensor in file.tensors.items() if name not in self.unused}
        stored = _tower_tensors(stored, encoder["num_hidden_layers"], encoder["hidden_size"])
        stored = self.regroup(stored, fields) if self.regroup else stored
        tensors = tensors_from_gguf(stored, self.names, self.transforms, fields)
        return Multimodal(config, processor, tensors)

    def write_config(self, config: VisionConfig, tiler: Tiler, text: Config) -> Export:
        """Return the keys of the mmproj file, or raise UsageError if llama.cpp cannot run it."""
        settings = TowerSettings(config, config.vision_config, tiler, text)
        export = Export(self.projector, "clip.vision.")
        for rule in (*_DEFAULT_RULES, *self.keys):
            export.keys |= rule.write(settings, export)
        return export

    def write_tensor(self, name: str, tensor: Stored, config: VisionConfig) -> Stored:
        """Return a checkpoint's tensor as GGUF stores it under `name`."""
        return tensor_to_gguf(name, tensor, self.transforms, config)


def _tower_tensors(tensors: Mapping[str, Stored], layers: int, width: int) -> dict[str, Stored]:
    """Return the tensors of the image tower's first `layers` layers, and those of its projector.

    Older files have the names of the MLP's two matrices swapped, which is undone here.
    """
    shape = getattr(tensors.get("v.blk.0.ffn_down.weight"), "shape", (width,))
    swaps = {".ffn_up.": ".ffn_down.", ".ffn_down.": ".ffn_up."} if shape[0] != width else {}
    found = {}
    for name, tensor in tensors.items():
        layer = re.match(r"v\.blk\.(\d+)\.", name)
        if re.match(r"v\.|mm\.(?!a\.)", name) and not (layer and int(layer[1]) >= layers):
            found[re.sub(r"\.ffn_\w+\.", lambda part: swaps.get(part[0], part[0]), name)] = tensor
    return found


def _write_required_keys(settings: TowerSettings[Any, Any], export: Export) -> Values:
    """Return the keys that llama.cpp requires of every tower, though some have no use for them."""
    tiler = settings.processor
    mean, std = (tiler.image_mean, tiler.image_std) if tiler.do_normalize else ((0,) * 3, (1,) * 3)
    return {
        "projection_dim": settings.text.hidden_size,
        "image_mean": list(map(float, mean)),
        "image_std": list(map(float, std)),
    }


_DEFAULT_RULES: tuple[KeyRule, ...] = (
    Key("embedding_length", "encoder.hidden_size"),
    Key("feed_forward_length", "encoder.intermediate_size"),
    Key("block_count", "encoder.num_hidden_layers"),
    Key("patch_size", "encoder.patch_size"),
    Rule(write=_write_required_keys),
)


def require_gelu(activation: Activation) -> None:
    """Raise UsageError unless this is the tanh GELU, which every exported tower declares."""
    if ACTIVATIONS[activation] != GeluTanh():
        raise UsageError(f"llama.cpp's tower has no {activation}; export with --images 0")


def note_fixed_settings(tiler: Tiler, export: Export, **fixed: float) -> None:
    """Note each setting of the image processor that differs from the one that llama.cpp builds in.

    `fixed` gives the built-in values beyond the rescaling by 1/255, which all towers have.
    """
    export.differences += [
        f"prepares images as if {name} were {value}"
        for name, value in {"do_rescale": True, "rescale_factor": 1 / 255, **fixed}.items()
        if not math.isclose(getattr(tiler, name), value, rel_tol=1e-6)
    ]


def read_gelu_and_colours(keys: TowerKeys, fields: Values) -> Values:
    """Return the pixels' mean and deviation, and refuse a tower whose activation is not GELU."""
    if not keys.file.get("clip.use_gelu", bool, False):
        keys.fail("the tower's activation is not GELU, which alone is supported")
    return {f"processor.{key}": keys.numbers(key) for key in ("image_mean", "image_std")}


def _write_siglip(settings: TowerSettings[Encoder, Any], export: Export) -> Values:
    require_gelu(settings.encoder.hidden_act)
    return {}


# The keys and the names of a SigLIP encoder.
SIGLIP_KEYS: tuple[KeyRule, ...] = (
    Rule(read_gelu_and_colours, _write_siglip),
    Key("attention.head_count", "encoder.num_attention_heads"),
    Key("attention.layer_norm_epsilon", "encoder.layer_norm_eps", float),
)
SIGLIP_NAMES = names(
    "embeddings.patch_embedding=patch_embd embeddings.position_embedding=position_embd",
    "post_layernorm=post_ln",
) + names(QKV, "self_attn.out_proj=attn_out layer_norm1=ln1 layer_norm2=ln2", PLAIN_MLP).within(
    "encoder.layers.#.", "blk.#."
)
