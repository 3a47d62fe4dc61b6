"""The manifest's records for a model that embeds or reranks texts, and does not generate."""

from typing import Any, Literal, TypeAlias

from lmcast.bundle.record import Record

Task: TypeAlias = Literal["generate", "embed", "rerank"]
Mode: TypeAlias = Literal["cls", "mean", "last"]
DenseActivation: TypeAlias = Literal["identity", "tanh", "gelu", "silu"]


class Dense(Record, frozen=True, kw_only=True):
    """A layer after the pooling. The tensors of layer N are `dense.N.weight` and `dense.N.bias`."""

    width: int
    has_bias: bool
    activation: DenseActivation
    digest: str = ""  # the SHA-256 of its file of weights, if it has one of its own


class Messages(Record, frozen=True, kw_only=True):
    """How texts become the messages that a chat template renders."""

    takes_parts: bool = False  # whether a message's content is a list of parts, and not a string
    variables: dict[str, Any] = {}


class Pooling(Record, frozen=True, kw_only=True):
    """How a text becomes one vector, or a query and a document become one score."""

    task: Literal["embed", "rerank"]
    # Which of the last layer's rows stand for the text. None leaves that to the family's
    # classifier, which then gives the score.
    mode: Mode | None
    # For a language model that judges by its next token, the token for yes and any token for no.
    # The score is the first one's logit minus the second one's.
    answers: list[int] = []
    dense: list[Dense] = []
    normalises: bool = False
    dimensions: int | None = None  # how many of a vector's values are kept, if not all

    longest: int | None = None  # the most tokens, if that is fewer than the model has positions
    prompts: dict[str, str] = {}  # texts that can go before the user's, by name
    default_prompt: str | None = None
    pools_prompt: bool = True  # whether a prompt's rows count in the pooling
    has_token_types: bool = False  # whether the document of a pair is told from its query
    messages: Messages | None = None  # None if texts go through no chat template


class Encoder(Record, frozen=True, kw_only=True):
    """A model whose rows attend both ways, so that each text runs whole in one step."""

    radius: int | None = None  # how far a sliding layer's row sees, to each side
    # If set, learned positions count from after this token's id, and the token itself takes none.
    padding_token: int | None = None
