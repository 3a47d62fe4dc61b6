"""The names of models on the Hugging Face hub: `OWNER/NAME`, with a `:TAG` and an `@REVISION`."""

import re
from pathlib import Path
from typing import NamedTuple

from lmcast.files import expanded

_PART = r"\w[\w.-]*"
_NAME = re.compile(
    rf"(?:hf\.co/(?={_PART}/))?(?P<repository>{_PART}(?:/{_PART})?)"
    rf"(?::(?P<before>\w[\w./-]*))?(?:@(?P<revision>{_PART}(?:/{_PART})*))?"
    r"(?(before)|(?::(?P<after>\w[\w./-]*))?)"
)


class HubName(NamedTuple):
    """A repository, at a branch, a tag or a commit. The `tag` chooses among its GGUF files."""

    repository: str
    revision: str | None = None
    tag: str | None = None


def hub_name(source: str | Path) -> HubName | None:
    """Return what a source names on the hub, or None if it is a path or no such name."""
    found = _NAME.fullmatch(source) if isinstance(source, str) else None
    if not found or expanded(source).exists():
        return None
    name = HubName(found["repository"], found["revision"], found["before"] or found["after"])
    if name.tag:  # without an owner, it is one of Ollama's names
        return name if "/" in name.repository else None
    return None if name.repository.lower().endswith(".gguf") else name
