"""The stack of layers that makes up every text model, and the blocks that most models share."""

from collections.abc import Callable
from functools import partial

from lmcast.ir.ops import Add
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import ACTIVATIONS, Activation, Config
from lmcast.nn.draft_head import PROJECTION, DraftHead
from lmcast.nn.network import Network
from lmcast.nn.pooling import decoder_score, pooled

# A layer, or a part of one. It takes the layer's index, the layer's name in the checkpoint, such as
# "model.layers.3", and the input rows. It gives the output rows.
Block = Callable[[int, str, Tensor], Tensor]


def embeddings(net: Network, config: Config) -> tuple[Tensor, Tensor]:
    """Return the embedding table and the output head, which are one tensor if they are tied."""
    table, head, width = "model.embed_tokens.weight", "lm_head.weight", config.hidden_size
    if config.tie_word_embeddings:
        return net.weights.take_tied(table, head, config.vocab_size, width)
    return (
        net.weights.take(table, config.embedding_rows, width),
        net.weights.take(head, config.vocab_size, width),
    )


def _table_alone(net: Network, config: Config) -> Tensor:
    """Return the embedding table of a model that pools, and so has no use for an output head."""
    net.weights.ignore("lm_head.")
    return net.weights.take("model.embed_tokens.weight", config.embedding_rows, config.hidden_size)


def stack(
    net: Network,
    config: Config,
    layer: Block,
    last_norm: Callable[[Tensor], Tensor],
    scale: float | None = None,
    cap: float | None = None,
    draft_norm: Callable[[str, Tensor], Tensor] | None = None,
) -> Tensor:
    """Build a model from whole layers, each with its norms and residuals, and return its logits.

    `scale` multiplies the token embeddings, and `cap` is the soft cap of the logits. A family
    whose checkpoints may have a draft head gives its norm as `draft_norm`. The head's layer gets
    the index `num_hidden_layers`. A model that pools gives its pooled result in place of logits.
    """
    table, head = (_table_alone(net, config),) * 2 if net.pooling else embeddings(net, config)
    x = net.input_rows(table, scale)
    for index in range(config.num_hidden_layers):
        x = net.mark(f"layer.{index}", layer(index, f"model.layers.{index}", x))
        x = net.add_deepstack(index, x)
    x = last_norm(x)
    if pooling := net.pooling:
        return pooled(
            net, x, pooling, lambda row: decoder_score(net, row, len(pooling.answers), cap)
        )
    if draft_norm and net.weights.has(f"{PROJECTION}.weight", default=config.has_draft_head):
        draft = DraftHead(table, head, x, draft_norm, partial(layer, config.num_hidden_layers))
        net.build_draft_head = partial(draft.graph, net)
    return net.logits(x, head, cap)


def decoder(
    net: Network,
    config: Config,
    mixer: Block,
    mlp: Block,
    norms: tuple[str, str, str] = ("input_layernorm", "post_attention_layernorm", "norm"),
    scale: float | None = None,
    may_draft: bool = False,
) -> Tensor:
    """Build a pre-norm decoder, and return its logits.

    Each layer computes x += mixer(rms_norm(x)), and then x += mlp(rms_norm(x)). The mixer is the
    block that mixes positions, and is usually attention. `norms` names the norm before the mixer,
    that before the MLP, and that before the head. `scale` multiplies the embeddings. `may_draft`
    says that the family's checkpoints may have a draft head.
    """
    eps = config.rms_norm_eps
    draft_norm = partial(net.rms_norm, eps=eps) if may_draft else None

    def layer(index: int, name: str, x: Tensor) -> Tensor:
        if config.is_skipped(index, net.limits):
            net.weights.ignore(f"{name}.")
            return x
        x = Add()(x, mixer(index, name, net.rms_norm(f"{name}.{norms[0]}", x, eps)))
        return Add()(x, mlp(index, name, net.rms_norm(f"{name}.{norms[1]}", x, eps)))

    last_norm = partial(net.rms_norm, f"model.{norms[2]}", eps=eps)
    return stack(net, config, layer, last_norm, scale, draft_norm=draft_norm)


def sandwich_layer(
    norm: Callable[[str, Tensor], Tensor],
    attention: Block,
    mlp: Block,
    beside_mlp: Block | None = None,
) -> Block:
    """Return a whole layer for `stack`, in which each block has a norm before it and after it.

    The result of `beside_mlp` is added to the MLP's. It gets its input before the MLP's norm.
    """

    def layer(index: int, name: str, x: Tensor) -> Tensor:
        h = attention(index, name, norm(f"{name}.input_layernorm", x))
        x = Add()(x, norm(f"{name}.post_attention_layernorm", h))
        h = mlp(index, name, norm(f"{name}.pre_feedforward_layernorm", x))
        h = Add()(h, beside_mlp(index, name, x)) if beside_mlp else h
        return Add()(x, norm(f"{name}.post_feedforward_layernorm", h))

    return layer


def attention_block(
    net: Network,
    config: Config,
    bias: bool = False,
    output_bias: bool = False,
    head_norm: Callable[[str, Tensor], Tensor] | None = None,
    scale: float | None = None,
) -> Block:
    """Return grouped-query attention with RoPE, whose modules are `self_attn.q_proj` and so on.

    `bias` is for Q, K and V. `head_norm` is applied to each head of Q and K before RoPE. `scale`
    multiplies the scores, and is 1 ÷ √head size by default.
    """

    def block(index: int, layer: str, x: Tensor) -> Tensor:
        name = f"{layer}.self_attn"
        q, k, v = net.qkv(name, x, config.heads(index), bias)
        if head_norm:
            q, k = head_norm(f"{name}.q_norm", q), head_norm(f"{name}.k_norm", k)
        h = self_attention(net, config, index, q, k, v, scale)
        return net.linear(f"{name}.o_proj", h, x.width, output_bias)

    return block


def mlp_block(net: Network, config: Config, activation: Activation, bias: bool = False) -> Block:
    """Return a gated MLP, whose modules are `mlp.gate_proj`, `mlp.up_proj` and `mlp.down_proj`."""
    width, op = config.intermediate_size, ACTIVATIONS[activation]
    return lambda index, layer, x: net.gated_mlp(f"{layer}.mlp", x, width, op, bias)


def self_attention(
    net: Network,
    config: Config,
    index: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
) -> Tensor:
    """Apply any RoPE to Q and K, add K and V to the layer's cache, and attend over that cache."""
    if config.has_rope(index):
        q, k = (net.rotate(x, config.rope(index)) for x in (q, k))
    cache = net.cache(f"layer.{index}", k, v, config.window(index), config.has_bidirectional_images)
    return net.attend(q, cache, scale)
