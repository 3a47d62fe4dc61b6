"""The parts from which a family declares how GGUF stores its models.

A mapping has three parts: config keys, tensor names and tensor transforms. Each is declared once,
and serves both to read a GGUF file and to export one.
"""

from lmcast.families.gguf.keys import Export, Key, Keys, Rule, TensorFlag, TextKeys, Values
from lmcast.families.gguf.rope import Rope
from lmcast.families.gguf.rules import (
    HEADS_FILL_WIDTH,
    SHARED_WIDTH_KEY,
    SIGMOID_GATING,
    Experts,
    Fixed,
    FixedActivation,
    SlidingWindow,
)
from lmcast.families.gguf.tensor_names import (
    Names,
    expert_names,
    layer_names,
    names,
    shared_expert_names,
)
from lmcast.families.gguf.text import GgufMapping
from lmcast.families.gguf.transforms import INTERLEAVED_ROPE, Transform, norm_offset

__all__ = [
    "HEADS_FILL_WIDTH",
    "INTERLEAVED_ROPE",
    "SHARED_WIDTH_KEY",
    "SIGMOID_GATING",
    "Experts",
    "Export",
    "Fixed",
    "FixedActivation",
    "GgufMapping",
    "Key",
    "Keys",
    "Names",
    "Rope",
    "Rule",
    "SlidingWindow",
    "TensorFlag",
    "TextKeys",
    "Transform",
    "Values",
    "expert_names",
    "layer_names",
    "names",
    "norm_offset",
    "shared_expert_names",
]
