"""BERT, the encoder behind MiniLM, E5, BGE and their rerankers.

RoBERTa's layers are built here too. They differ only in how they count positions, and in the names
of their classifier.
"""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from lmcast.bundle.pooling import Encoder
from lmcast.families import gguf
from lmcast.families.layouts import TensorLayout
from lmcast.families.model import TextModel
from lmcast.formats import Stored
from lmcast.ir.entry_points import InputName
from lmcast.ir.ops import Add, Embed
from lmcast.ir.tensor import Tensor
from lmcast.nn import pooling
from lmcast.nn.config import ACTIVATIONS, Activation, Config, Size, Sizes, without_rope
from lmcast.nn.decoder import self_attention
from lmcast.nn.network import Network
from lmcast.nn.state import column
from lmcast.nn.weights import kept_float
from lmcast.sources.gguf.file import File
from lmcast.sources.gguf.vocabulary import TokenizerQuirks
from lmcast.sources.tokenizer.classes import AutoTokenizerRule


class BertConfig(Config):
    """The config of a BERT or a RoBERTa."""

    default_sizes = Sizes(30_522, 768, 3072, 12, 12)
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    pad_token_id: Annotated[int, Field(ge=0)] = 1
    layer_norm_eps: float = Field(default=1e-12, ge=0)
    hidden_act: Activation = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False

    @property
    def encoder(self) -> Encoder:
        return Encoder(padding_token=None if self.model_type == "bert" else self.pad_token_id)

    @property
    def most_positions(self) -> int:
        padding = self.encoder.padding_token
        return self.max_position_embeddings - (0 if padding is None else padding + 1)

    def has_rope(self, layer: int) -> bool:
        return False

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return super().normalise(without_rope(fields))


def build(net: Network, config: BertConfig) -> Tensor:
    assert net.pooling
    width, weights = config.hidden_size, net.weights

    def norm(name: str, x: Tensor) -> Tensor:
        return net.layer_norm(name, x, config.layer_norm_eps)

    def looked_up(name: str, count: int, input: InputName) -> Tensor:
        return Embed()(kept_float(weights.take(name, count, width)), column(input))

    def attention(index: int, name: str, x: Tensor) -> Tensor:
        count, _, size = config.heads(index)
        inputs = {"q": x, "k": x, "v": net.balanced(f"{name}.v_proj", x)}
        q, k, v = (net.heads(f"{name}.{p}_proj", inputs[p], count, size, bias=True) for p in "qkv")
        return net.linear(
            f"{name}.o_proj", self_attention(net, config, index, q, k, v), width, True
        )

    def classifier(x: Tensor) -> Tensor:
        is_roberta = weights.has("classifier.dense.weight", config.model_type != "bert")
        h = net.exact_linear("classifier.dense" if is_roberta else "pooler.dense", x, width, True)
        return net.exact_linear("classifier.out_proj", pooling.ACTIVATIONS["tanh"](h), 1, bias=True)

    x = net.embed(weights.take("model.embed_tokens.weight", config.vocab_size, width))
    types = looked_up("model.embed_types.weight", config.type_vocab_size, InputName.TOKEN_TYPES)
    count = config.max_position_embeddings
    x = Add()(Add()(x, types), looked_up("model.embed_positions.weight", count, InputName.PLACES))
    x = net.mark("embedding", norm("model.embed_norm", x))
    for index in range(config.num_hidden_layers):
        name = f"model.layers.{index}"
        x = norm(f"{name}.attention_norm", Add()(attention(index, f"{name}.self_attn", x), x))
        h = net.balanced(f"{name}.mlp.fc1", x)
        h = net.mlp(f"{name}.mlp", h, config.intermediate_size, ACTIVATIONS[config.hidden_act])
        x = net.mark(f"layer.{index}", norm(f"{name}.mlp_norm", Add()(h, x)))
    weights.ignore("embeddings.position_ids", "embeddings.token_type_ids")
    return pooling.pooled(net, x, net.pooling, classifier)


_LAYOUT = TensorLayout(
    (
        (r"^(bert|roberta)\.", ""),
        (r"LayerNorm\.gamma$", "LayerNorm.weight"),
        (r"LayerNorm\.beta$", "LayerNorm.bias"),
        (r"^embeddings\.word_embeddings", "model.embed_tokens"),
        (r"^embeddings\.position_embeddings", "model.embed_positions"),
        (r"^embeddings\.token_type_embeddings", "model.embed_types"),
        (r"^embeddings\.LayerNorm", "model.embed_norm"),
        (r"^encoder\.layer\.", "model.layers."),
        (r"attention\.self\.([qkv])(uery|ey|alue)", r"self_attn.\1_proj"),
        (r"attention\.output\.dense", "self_attn.o_proj"),
        (r"attention\.output\.LayerNorm", "attention_norm"),
        (r"intermediate\.dense", "mlp.fc1"),
        (r"output\.dense", "mlp.fc2"),
        (r"output\.LayerNorm", "mlp_norm"),
        (r"^classifier(?=(\.weight|\.bias)?$)", "classifier.out_proj"),
    )
)


def _read_tables(keys: gguf.TextKeys, fields: gguf.Values) -> gguf.Values:
    """Read the sizes of the tables. A RoBERTa's positions have lost their unused first rows."""
    if "cls.output.weight" in keys.file.tensors and "cls.weight" not in keys.file.tensors:
        keys.fail(
            "the classifier lacks its first layer, which llama.cpp's converter drops from a BERT, "
            "so the scores would not be the model's; use its safetensors checkpoint"
        )
    return {
        "max_position_embeddings": keys.file.shape("position_embd.weight")[0],
        "type_vocab_size": keys.file.shape("token_types.weight")[0],
        "is_decoder": bool(keys.integer("attention.causal", False)),
    }


def _correct(file: File) -> File:
    """Give each matrix of one row its second axis, which converters may leave out."""
    names = file.tensors.keys() & {"token_types.weight", "cls.output.weight"}
    rows = {name: file.tensors[name] for name in names if len(file.tensors[name].shape) == 1}
    matrices = {name: Stored.of(row.read()[None]) for name, row in rows.items()}
    return replace(file, tensors={**file.tensors, **matrices})


GGUF = gguf.GgufMapping(
    "bert",
    keys=(gguf.Rule(_read_tables),),
    names=gguf.names(
        "model.embed_positions=position_embd model.embed_types=token_types",
        "model.embed_norm=token_embd_norm classifier.dense=cls classifier.out_proj=cls.output",
    )
    + gguf.layer_names(
        "attention_norm=attn_output_norm mlp_norm=layer_output_norm mlp.fc1=ffn_up mlp.fc2=ffn_down"
    ),
    epsilon=gguf.Key("attention.layer_norm_epsilon", "layer_norm_eps", float),
    rope=gguf.Rule(),
    tokenizer=TokenizerQuirks(frames_pairs=True),
    can_export=False,
    correct=_correct,
)

_TOKENIZER = AutoTokenizerRule("BertTokenizer")

TEXT = TextModel(
    ("bert",),
    BertConfig,
    build,
    GGUF,
    tokenizer=_TOKENIZER,
    layout=_LAYOUT,
    task_heads=("pooler", "classifier", "cls", "lm_head"),
)
