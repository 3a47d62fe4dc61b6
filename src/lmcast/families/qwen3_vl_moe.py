"""Qwen3-VL with experts, which puts Qwen3-VL's image tower before a Qwen3-MoE."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from lmcast.families import qwen3_moe
from lmcast.families.layouts import TensorLayout, stack_of
from lmcast.families.model import TextModel, VisionModel
from lmcast.families.qwen3_vl import text as dense
from lmcast.families.qwen3_vl.vision import TOWER
from lmcast.formats import Stored
from lmcast.nn.config import Count, Size, Sizes


class Qwen3VlMoeTextConfig(qwen3_moe.Qwen3MoeConfig):
    """The `text_config` of a Qwen3-VL with experts, which has no sliding window."""

    num_key_value_heads: Count | None = 16
    max_position_embeddings: Size = 128_000
    num_experts: Count = 60
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Size = 1408
    norm_topk_prob: Literal[True] = True

    default_theta: ClassVar[float] = 500_000.0
    default_sizes: ClassVar[Sizes] = Sizes(151_936, 2048, 5632, 24, 16)

    def window(self, layer: int) -> None:
        return None


@dataclass(frozen=True)
class _EitherWayRound(TensorLayout):
    """The published checkpoints hold each expert as [inputs, outputs], and newer ones transposed.

    As in `transformers`, the shape tells which, and a square matrix is taken to be the newer kind.
    """

    def arranged(
        self, tensors: Mapping[str, Stored], config: Qwen3VlMoeTextConfig
    ) -> dict[str, Stored]:
        width, inner = config.hidden_size, config.moe_intermediate_size
        shapes = {"gate_up_proj": (2 * inner, width), "down_proj": (width, inner)}
        found = dict(tensors)
        for name, stack in tensors.items():
            shape = shapes.get(name.rpartition(".experts.")[2])
            if shape and shape != stack.shape[1:] == shape[::-1] and stack.shape[0]:
                found[name] = stack_of([matrix.transposed() for matrix in stack.matrices()])
        return super().arranged(found, config)


GGUF = replace(qwen3_moe.GGUF, architecture="qwen3vlmoe", rope=dense.GGUF.rope)

TEXT = TextModel(
    ("qwen3_vl_moe_text",),
    Qwen3VlMoeTextConfig,
    qwen3_moe.build,
    GGUF,
    layout=_EitherWayRound(),
)

VISION = VisionModel(
    ("qwen3_vl_moe",),
    TEXT,
    TOWER,
    image_modules=("visual",),
    tokenizers={"qwen3_vl_moe": qwen3_moe.TEXT.tokenizer},
)
