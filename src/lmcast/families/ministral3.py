"""Ministral 3, a Mistral whose queries grow with their position, and the text of Mistral 3."""

from functools import cache
from typing import Any, ClassVar

from pydantic import Field

from lmcast.families import gguf, mistral
from lmcast.families.model import TextModel, VisionModel
from lmcast.ir.attention import ScaleByPosition
from lmcast.ir.ops import Rope
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import Activation, Config, Count, Size, Sizes
from lmcast.nn.decoder import decoder, mlp_block
from lmcast.nn.network import Network
from lmcast.nn.rope import yarn_gain
from lmcast.sources.gguf.file import File

_STRENGTH = "llama_4_scaling_beta"  # which config.json keeps among RoPE's settings

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    _STRENGTH: 0.1,
}


class Ministral3Config(Config):
    """The config of a Ministral 3."""

    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    max_position_embeddings: Size = 262_144
    rms_norm_eps: float = Field(default=1e-5, ge=0)
    hidden_act: Activation = "silu"
    sliding_window: Size | None = None
    llama_4_scaling_beta: float = 0.0

    default_sizes: ClassVar[Sizes] = Sizes(131_072, 4096, 14_336, 34, 32)

    def window(self, layer: int) -> int | None:
        return self.sliding_window

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        place = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
        if isinstance(rope := fields.get(place, _DEFAULT_ROPE), dict):
            others = {name: value for name, value in rope.items() if name != _STRENGTH}
            fields = fields | {place: others, _STRENGTH: rope.get(_STRENGTH) or 0.0}
        return super().normalise(fields)


def build(net: Network, config: Ministral3Config) -> Tensor:
    rope, strength = config.rope_parameters, config.llama_4_scaling_beta

    @cache
    def query_angles(size: int) -> Tensor:
        """Return RoPE's cosines and sines, scaled so that they scale the queries too."""
        grow = ScaleByPosition(strength, rope.original_max_position_embeddings)
        angles = net.angles(rope, size)
        return grow(angles, net.addresses.positions) if strength else angles

    def attention(index: int, layer: str, x: Tensor) -> Tensor:
        q, k, v = net.qkv(f"{layer}.self_attn", x, config.heads(index))
        cached = net.cache(f"layer.{index}", net.rotate(k, rope), v, config.window(index))
        h = net.attend(Rope()(q, query_angles(q.dim(2))), cached)
        return net.linear(f"{layer}.self_attn.o_proj", h, x.width)

    return decoder(net, config, attention, mlp_block(net, config, config.hidden_act))


def _read_scales(keys: gguf.TextKeys, fields: gguf.Values) -> gguf.Values:
    """Read the queries' growth, and the divisor of YaRN's gain."""
    rope = fields["rope_parameters"] | {_STRENGTH: keys.number("attention.temperature_scale", 0)}
    rope["original_max_position_embeddings"] = keys.integer(_PERIOD_KEY, keys.context)
    if rope["rope_type"] == "yarn":
        weight = keys.number("rope.scaling.yarn_log_multiplier", 0)
        rope["attention_factor"] /= yarn_gain(rope["factor"], weight)
    return {"rope_parameters": rope, "sliding_window": None}


def _write_scales(config: Ministral3Config, export: gguf.Export) -> gguf.Values:
    return {
        "attention.temperature_scale": config.llama_4_scaling_beta,
        _PERIOD_KEY: config.rope_parameters.original_max_position_embeddings,
    }


def _correct(file: File) -> File:
    """Repair Ollama's older files, which have their own keys for RoPE, and no pre-tokenizer."""
    file = file.renamed(
        {
            r"(?<=rope\.scaling\.)(?=beta_)": "yarn_",
            r"(?<=rope\.scaling\.)mscale_all_dim$": "yarn_log_multiplier",
            r"rope\.scaling_beta$": "attention.temperature_scale",
        }
    )
    is_unnamed = file.get("tokenizer.ggml.pre", str, "") in ("", "default")
    return file.amended({}, {"tokenizer.ggml.pre": "tekken"} if is_unnamed else {})


_PERIOD_KEY = "rope.scaling.original_context_length"

GGUF = gguf.GgufMapping(
    "mistral3",
    "ministral3",
    keys=(gguf.Rule(_read_scales, _write_scales),),
    transforms=(gguf.INTERLEAVED_ROPE,),
    correct=_correct,
)

TEXT = TextModel(("ministral3",), Ministral3Config, build, GGUF, tokenizer=mistral.TEXT.tokenizer)
VISION = VisionModel(
    ("mistral3",),
    mistral.TEXT,
    None,
    ("vision_tower", "multi_modal_projector"),
    tied=True,
    tokenizers={"mistral3": mistral.TEXT.tokenizer},
)
