"""An ahead-of-time compiler and runtime for language models.

`compile` turns a checkpoint into a bundle: a folder with its weights and native code. `load` opens
a bundle as a `Model`, which generates text.

The names in `__all__` are the public API. The only public submodule is `lmcast.plugin`.
"""

import importlib
from typing import TYPE_CHECKING

from lmcast.errors import BundleError, DeviceError, LmcastError, SourceError, UsageError
from lmcast.version import __version__

if TYPE_CHECKING:
    from lmcast.api import compile, load
    from lmcast.chat.reader import ToolCall
    from lmcast.runtime.embeddings import EncodedImage
    from lmcast.runtime.model import Model
    from lmcast.runtime.requests import Piece, Result
    from lmcast.runtime.sampling import Logprob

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
    "ToolCall",
    "UsageError",
    "__version__",
    "compile",
    "load",
]

_MODULES = ("api", "runtime.embeddings", "runtime.requests", "runtime.sampling")


def __getattr__(name: str) -> object:
    """Import a public name on first use, so that importing the package itself is quick."""
    for module in _MODULES if name in __all__ else ():
        if found := getattr(importlib.import_module(f"lmcast.{module}"), name, None):
            return found
    raise AttributeError(f"module 'lmcast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
