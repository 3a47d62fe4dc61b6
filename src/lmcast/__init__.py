"""An ahead-of-time compiler and runtime for language models.

The names below are the public API. Of the modules, only `plugin` is public too.
"""

from lmcast.api import compile, load
from lmcast.errors import BundleError, DeviceError, LmcastError, SourceError, UsageError
from lmcast.runtime.embeddings import EncodedImage
from lmcast.runtime.model import Model
from lmcast.runtime.requests import Piece, Result
from lmcast.runtime.sampling import Logprob
from lmcast.version import __version__

__all__ = [
    "BundleError",
    "DeviceError",
    "EncodedImage",
    "LmcastError",
    "Logprob",
    "Model",
    "Piece",
    "Result",
    "SourceError",
    "UsageError",
    "__version__",
    "compile",
    "load",
]
