"""The pre-norm decoder that most families are."""

from collections.abc import Callable

from lmcast.ir.ops import Add
from lmcast.ir.tensor import Tensor
from lmcast.models.config import Config
from lmcast.models.network import Network

# (the layer's index, the name of its module, the normed rows)
Block = Callable[[int, str, Tensor], Tensor]


def embeddings(net: Network, config: Config) -> tuple[Tensor, Tensor]:
    """The input table and the output head."""
    table, head, width = "model.embed_tokens.weight", "lm_head.weight", config.hidden_size
    if config.tie_word_embeddings:
        return net.weights.take_tied(table, head, config.vocab_size, width)
    return net.weights.take(table, config.table_rows, width), net.weights.take(
        head, config.vocab_size, width
    )


def decoder(
    net: Network,
    config: Config,
    mixer: Block,
    mlp: Block,
    norms: tuple[str, str, str] = ("input_layernorm", "post_attention_layernorm", "norm"),
) -> Tensor:
    """The logits. `norms` names those before the mixer, before the MLP and before the head."""
    table, head = embeddings(net, config)
    x, eps = net.first_rows(table), config.rms_norm_eps
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        if config.skips(index, net.limits):
            net.weights.ignore(f"{layer}.")
        else:
            x = Add()(x, mixer(index, layer, net.rms_norm(f"{layer}.{norms[0]}", x, eps)))
            x = Add()(x, mlp(index, layer, net.rms_norm(f"{layer}.{norms[1]}", x, eps)))
        x = net.mark(f"layer.{index}", x)
    return net.logits(net.rms_norm(f"model.{norms[2]}", x, eps), head)


def self_attention(
    net: Network,
    config: Config,
    index: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
) -> Tensor:
    """RoPE, then attention over the layer's own cache."""
    q, k = (net.rotate(x, config.rope(index)) for x in (q, k))
    return net.attend(q, net.cache(f"layer.{index}", k, v, config.window(index)), scale)
