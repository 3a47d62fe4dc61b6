"""The base classes of the configs of image towers."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from lmcast.images.tiler import Side, Tiler
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import Activation, Count, Fields, Size, Width
from lmcast.nn.network import PLAIN_IMAGE_ROWS, ImageRows
from lmcast.nn.tower import Tower

# Gives the text of the token with an id.
TokenText = Callable[[int], str]


class Encoder(Fields):
    """The fields of a `vision_config`, with SigLIP's defaults."""

    hidden_size: Width = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    num_channels: Literal[3] = 3
    patch_size: Side = 16
    hidden_act: Activation = "gelu_pytorch_tanh"
    layer_norm_eps: float = Field(default=1e-6, ge=0)

    @property
    def heads(self) -> tuple[int, int, int]:
        """The number of query heads, the number of KV heads, and their size."""
        count = self.num_attention_heads
        return count, count, self.hidden_size // count

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        count, kv_heads, size = self.heads
        if count % kv_heads or not 0 < size <= 1024:
            raise ValueError(
                f"{count} heads of size {size}, with {kv_heads} for keys, are not supported"
            )
        return self


class VisionConfig(Fields):
    """The outer fields of a multimodal config, with the methods that build its image tower."""

    image_token_id: int = Field(ge=0)
    vision_config: Encoder

    # Whether the text model reads the tower's results through cross-attention, not as embeddings.
    uses_cross_attention: ClassVar[bool] = False

    @property
    def image_rows(self) -> ImageRows:
        """What the text model does with an image's rows, besides taking their embeddings."""
        return PLAIN_IMAGE_ROWS

    def tiler(self, processor: Mapping[str, Any], token_text: TokenText) -> Tiler:
        """Return the tiler for the image processor's settings.

        Raises ValueError if they do not suit the tower.
        """
        raise NotImplementedError

    def tower(self, net: Tower, tiler: Any, width: int) -> Tensor:
        """Build the tower, and return its results: a row of `width` values for each wanted row.

        If the text model takes deep-stack features, those follow in the same row.
        """
        raise NotImplementedError


def image_token_field(default: int) -> Any:
    """Declare the id of the image's placeholder token, which configs name in two ways."""
    return Field(
        default, ge=0, validation_alias=AliasChoices("image_token_id", "image_token_index")
    )


def with_fixed_settings(processor: Mapping[str, Any], **fixed: object) -> dict[str, Any]:
    """Return the processor's settings with the `fixed` ones that config.json dictates.

    Raises ValueError if the processor has another value for one of them.
    """
    for name, value in fixed.items():
        if processor.get(name, value) != value:
            raise ValueError(f"{name} is {processor[name]}, but config.json calls for {value}")
    return {**processor, **fixed}
