"""The config fields that decoder families share, under the names and defaults of `transformers`."""

from typing import Annotated, Any, ClassVar, Final, Literal, NamedTuple, Self, TypeAlias, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from lmcast.bundle.pooling import Encoder
from lmcast.ir.ops import Gelu, GeluTanh, Silu
from lmcast.ir.tensor import Op
from lmcast.nn.rope import RopeConfig, gather_rope_fields
from lmcast.nn.routing import Routing
from lmcast.nn.state import Limits

# Kernels keep a few rows on the stack, and unroll their loops over a head.
WIDEST_ROW = 1 << 16
WIDEST_HEAD = 1024


def _not_a_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _no_overrides(value: object) -> object:
    if value:
        raise ValueError("settings for single layers are not supported in this family")
    return value


# Types for positive integers: any size, a number of layers or heads, and the width of a row.
Size = Annotated[int, BeforeValidator(_not_a_bool), Field(gt=0, lt=2**31)]
Count = Annotated[int, BeforeValidator(_not_a_bool), Field(gt=0, le=1024)]
Width = Annotated[int, BeforeValidator(_not_a_bool), Field(gt=0, le=WIDEST_ROW)]

Activation: TypeAlias = Literal["silu", "swish", "gelu", "gelu_pytorch_tanh", "gelu_new"]
ACTIVATIONS: dict[Activation, Op] = {
    "silu": Silu(),
    "swish": Silu(),
    "gelu": Gelu(),
    "gelu_pytorch_tanh": GeluTanh(),
    "gelu_new": GeluTanh(),
}

AttentionType: TypeAlias = Literal["full_attention", "sliding_attention"]
FULL: Final = "full_attention"
SLIDING: Final = "sliding_attention"
LINEAR: Final = "linear_attention"  # the type of a recurrent layer


class Fields(BaseModel):
    """An immutable, validated view of some fields of a config. Undeclared fields are ignored.

    A null stands for the field's default, unless its type allows None.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _read(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        declared = cls.model_fields.items()
        nullable = {name for name, field in declared if type(None) in get_args(field.annotation)}
        return cls.normalise({k: v for k, v in fields.items() if v is not None or k in nullable})

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Return the raw fields, with older names and layouts turned into the declared ones."""
        return fields


class Sizes(NamedTuple):
    """The sizes that every text model has."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int


class Config(Fields):
    """The base of every text model's config, to which a family adds its own fields.

    A field whose other values the family does not implement is typed as a `Literal` of the value
    that it needs, so that any other is refused.
    """

    model_type: str
    vocab_size: Size
    hidden_size: Width
    intermediate_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = Field(default=1e-6, ge=0)
    tie_word_embeddings: bool = False
    rope_parameters: RopeConfig
    is_causal: Literal[True] = True  # if False, `transformers` makes any decoder bidirectional
    per_layer_config: Annotated[dict[int, Any] | None, BeforeValidator(_no_overrides)] = None

    # Whether `transformers` lets this family rotate only a part of each head.
    partial_rope: ClassVar[bool] = False
    default_theta: ClassVar[float] = 10_000.0  # for a config that states no RoPE base
    # For a config that leaves some out, as a `text_config` may. These are a Llama's.
    default_sizes: ClassVar[Sizes] = Sizes(32_000, 4096, 11_008, 32, 32)

    @property
    def embedding_rows(self) -> int:
        """The number of rows in the embedding table, which may exceed the number of logits."""
        return self.vocab_size

    @property
    def encoder(self) -> Encoder | None:
        """What the runtime must know if all rows attend both ways, or None for a causal model."""
        return None

    @property
    def most_positions(self) -> int | None:
        """The length that no sequence can pass, if the model's positions are learned."""
        return None

    @property
    def has_bidirectional_images(self) -> bool:
        """Whether some layers let the tokens of an image attend to each other bidirectionally."""
        return False

    @property
    def has_draft_head(self) -> bool:
        """Whether the config describes a head for multi-token prediction."""
        return False

    @property
    def filler_token(self) -> int:
        """The token id that a row gets if its embedding is given, as those of an image are."""
        return 0

    @property
    def routing(self) -> Routing | None:
        """How the layers that have experts choose them, or None for a dense model."""
        return None

    def is_skipped(self, layer: int, limits: Limits) -> bool:
        """Return whether a layer can have no effect under these limits, and so is left out."""
        return False

    def heads(self, layer: int) -> tuple[int, int, int]:
        """Return a layer's number of query heads, its number of KV heads, and their size."""
        count = self.num_attention_heads
        return count, self.num_key_value_heads or count, self.head_dim or self.hidden_size // count

    def window(self, layer: int) -> int | None:
        """Return the size of a layer's sliding window, or None if it attends to all positions."""
        return None

    def has_rope(self, layer: int) -> bool:
        """Return whether a layer rotates its queries and keys."""
        return True

    def rope(self, layer: int) -> RopeConfig:
        """Return the settings of a layer's RoPE."""
        return self.rope_parameters

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        longest = {"max_position_embeddings": cls.default("max_position_embeddings")}
        fields = {**cls.default_sizes._asdict(), **longest, **fields}
        return fields | {"rope_parameters": gather_rope_fields(fields, cls.default_theta)}

    @classmethod
    def default(cls, name: str) -> Any:
        """Return the default value of a field."""
        return cls.model_fields[name].default

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        types = getattr(self, "layer_types", None)
        if types is not None and len(types) != self.num_hidden_layers:
            raise ValueError(
                f"num_hidden_layers = {self.num_hidden_layers}, but layer_types lists {len(types)}"
            )
        for layer in range(self.num_hidden_layers):
            count, kv_heads, size = self.heads(layer)
            if count % kv_heads:
                raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
            if (
                (size % 2 and self.has_rope(layer))
                or not 0 < size <= WIDEST_HEAD
                or count * size > WIDEST_ROW
            ):
                raise ValueError(
                    f"the heads are {count} of size {size}; lmcast needs an even size of at most "
                    f"{WIDEST_HEAD}, and at most {WIDEST_ROW} values in all"
                )
            if self.has_rope(layer):
                self.rope(layer).check(size, self.partial_rope)
            self.window(layer)
        _ = self.routing  # which checks its own fields
        return self


def without_rope(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the raw fields of a model that has no RoPE, with any settings for one made neutral."""
    unused = "rope_scaling", "partial_rotary_factor", "original_max_position_embeddings"
    kept = {name: value for name, value in fields.items() if name not in unused}
    return kept | {"rope_parameters": {"rope_theta": Config.default_theta}}


def sliding_window_of(kind: AttentionType, window: int | None) -> int | None:
    """Return the window of a layer of this type, given the size of the sliding window."""
    if kind == SLIDING and window is None:
        raise ValueError("layer_types has sliding layers, but there is no sliding_window")
    return window if kind == SLIDING else None
