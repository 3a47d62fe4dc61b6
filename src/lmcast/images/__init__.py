"""From a picture to a tower's inputs, with Pillow and NumPy alone. A family is one file."""

from typing import Annotated, Any, TypeAlias

from pydantic import Field, TypeAdapter

from lmcast.images.gemma4 import Gemma4Tiler
from lmcast.images.idefics3 import Idefics3Tiler
from lmcast.images.lfm2 import Lfm2Tiler
from lmcast.images.mllama import MllamaTiler
from lmcast.images.tiler import Tiler

_AnyTiler: TypeAlias = Annotated[
    Gemma4Tiler | Idefics3Tiler | Lfm2Tiler | MllamaTiler, Field(discriminator="kind")
]


def read_tiler(settings: dict[str, Any]) -> Tiler:
    """The tiler that a manifest describes."""
    return TypeAdapter[Tiler](_AnyTiler).validate_python(settings)
