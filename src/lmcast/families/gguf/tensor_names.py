"""Tables that translate the names of tensors between `transformers` and GGUF."""

import re
from dataclasses import dataclass
from functools import cached_property

_LAYER = re.compile(r"(?<=layers\.)\d+|(?<=blk\.)\d+")


@dataclass(frozen=True)
class Names:
    """Pairs of a name in `transformers` and its name in GGUF, with # for a layer's number.

    A pair names either one tensor or a module, and then covers its `.weight` and its `.bias`.
    If a name is in several pairs, the first one translates it.
    """

    pairs: tuple[tuple[str, str], ...] = ()

    def __add__(self, other: "Names") -> "Names":
        return Names(self.pairs + other.pairs)

    def within(self, prefix: str, gguf_prefix: str) -> "Names":
        """Return the same pairs with a prefix before each side."""
        return Names(tuple((prefix + name, gguf_prefix + gguf) for name, gguf in self.pairs))

    def to_gguf(self, name: str) -> str | None:
        """Return the GGUF name for a name in `transformers`, or None if no pair matches."""
        return _translate(name, self._to_gguf)

    def from_gguf(self, name: str) -> str | None:
        """Return the name in `transformers` for a GGUF name, or None if no pair matches."""
        return _translate(name, self._from_gguf)

    def lists(self, name: str) -> bool:
        """Return whether a pair names this GGUF tensor itself, and not only its module."""
        return _LAYER.sub("#", name) in self._from_gguf

    @cached_property
    def _to_gguf(self) -> dict[str, str]:
        return dict(reversed(self.pairs))

    @cached_property
    def _from_gguf(self) -> dict[str, str]:
        return {gguf: name for name, gguf in reversed(self.pairs)}


def _translate(name: str, table: dict[str, str]) -> str | None:
    layer, pattern = _LAYER.search(name), _LAYER.sub("#", name)
    module, dot, last = pattern.rpartition(".")
    found = table.get(pattern) or (table[module] + dot + last if module in table else None)
    return found.replace("#", layer[0]) if found and layer else found


def names(*lines: str) -> Names:
    """Parse pairs that are written as `transformers_name=gguf_name`, with spaces between them."""
    pairs = (pair.split("=") for line in lines for pair in line.split())
    return Names(tuple((name, gguf) for name, gguf in pairs))


def layer_names(*lines: str) -> Names:
    """Parse pairs as `names` does, for modules that lie in each layer of a text model."""
    return names(*lines).within("model.layers.#.", "blk.#.")


def expert_names(module: str, router: str) -> Names:
    """Return the pairs for a layer's router, and for its experts in `module`."""
    parts = (f"{module}.{part}_proj=ffn_{part}_exps" for part in ("gate", "up", "down", "gate_up"))
    return layer_names(f"{router}=ffn_gate_inp", *parts)


def shared_expert_names(module: str) -> Names:
    """Return the pairs for the expert in `module`, which every token goes through."""
    return layer_names(
        *(f"{module}.{part}_proj=ffn_{part}_shexp" for part in ("gate", "up", "down"))
    )


# Groups of pairs that text models and towers share.
QKV = "self_attn.q_proj=attn_q self_attn.k_proj=attn_k self_attn.v_proj=attn_v"
QK_NORMS = "self_attn.q_norm=attn_q_norm self_attn.k_norm=attn_k_norm"
GATED_MLP = "mlp.gate_proj=ffn_gate mlp.up_proj=ffn_up mlp.down_proj=ffn_down"
PLAIN_MLP = "mlp.fc1=ffn_up mlp.fc2=ffn_down"
PRE_NORMS = "input_layernorm=attn_norm post_attention_layernorm=ffn_norm"

# The names that every text model has, unless its mapping gives others.
DECODER_NAMES = names(
    "model.embed_tokens=token_embd model.norm=output_norm lm_head=output",
    "dense.0=dense_2 dense.1=dense_3 score=cls.output",
) + layer_names(QKV, "self_attn.o_proj=attn_output", QK_NORMS, GATED_MLP, PRE_NORMS)
