"""Dense Granite, which is a Llama with factors on its embeddings, scores, blocks and logits."""

from pydantic import PositiveFloat

from lmcast.families import gguf, llama
from lmcast.families.model import TextModel
from lmcast.ir.ops import Scale
from lmcast.ir.tensor import Tensor
from lmcast.nn.decoder import Block, attention_block, decoder, mlp_block
from lmcast.nn.network import Network
from lmcast.sources.tokenizer.classes import AutoTokenizerRule


class GraniteConfig(llama.LlamaConfig):
    """The config of a dense Granite."""

    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0  # in place of 1 ÷ √head size
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0  # a divisor


def build(net: Network, config: GraniteConfig) -> Tensor:
    return build_with(net, config, mlp_block(net, config, config.hidden_act, config.mlp_bias))


def attention(net: Network, config: GraniteConfig) -> Block:
    bias = config.attention_bias
    return attention_block(net, config, bias, bias, scale=config.attention_multiplier)


def build_with(
    net: Network, config: GraniteConfig, mlp: Block, mixer: Block | None = None
) -> Tensor:
    """Build a Granite whose layers have this block after their mixer, by default attention."""

    def scaled(block: Block) -> Block:
        return lambda index, layer, x: Scale(config.residual_multiplier)(block(index, layer, x))

    mixer = mixer or attention(net, config)
    logits = decoder(net, config, scaled(mixer), scaled(mlp), scale=config.embedding_multiplier)
    return Scale(1 / config.logits_scaling)(logits)


# In a Granite's file, this key says whether there is RoPE at all.
ROPE_SWITCH_KEY = "rope.scaling.finetuned"


def _read_variant(keys: gguf.TextKeys, fields: gguf.Values) -> gguf.Values:
    """Refuse a file without RoPE. One from a dense Granite 4 has its MLP's width in another key."""
    if not keys.integer(ROPE_SWITCH_KEY, True):
        keys.fail(f"{ROPE_SWITCH_KEY} is false, and a Granite without RoPE is not supported")
    width = 0 if fields["num_local_experts"] else keys.integer(gguf.SHARED_WIDTH_KEY, 0)
    return {"intermediate_size": width} if width else {}


def _read_unset_factors(keys: gguf.TextKeys, fields: gguf.Values) -> gguf.Values:
    """Give llama.cpp's value to each factor that is 0."""
    unset = {"embedding": 1.0, "attention": keys.head_size**-0.5, "residual": 1.0}
    return {f"{part}_multiplier": fields[f"{part}_multiplier"] or unset[part] for part in unset}


FACTOR_KEYS = (
    gguf.Key("embedding_scale", "embedding_multiplier", float, default=0.0),
    gguf.Key("attention.scale", "attention_multiplier", float, default=0.0),
    gguf.Key("residual_scale", "residual_multiplier", float, default=0.0),
    gguf.Key("logit_scale", "logits_scaling", float),
    gguf.Rule(read=_read_unset_factors),
)

GGUF = gguf.GgufMapping(
    "granite",
    keys=(*FACTOR_KEYS, gguf.TensorFlag("mlp_bias", "ffn_down.bias"), gguf.Rule(_read_variant)),
    transforms=(gguf.INTERLEAVED_ROPE,),
    rope=gguf.Rope(has_factors=True, has_longrope=True),
    has_biases=True,
)

TEXT = TextModel(
    ("granite",), GraniteConfig, build, GGUF, tokenizer=AutoTokenizerRule(is_forced=True)
)
