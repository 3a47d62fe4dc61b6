"""The base of the records that a bundle stores.

They are msgspec's structs and not pydantic's models, because importing pydantic would be a fifth of
a bundle's start-up time.
"""

from typing import Any, Self

import msgspec


class Record(msgspec.Struct, frozen=True):
    """An immutable record."""

    def plain(self, *without: str) -> dict[str, Any]:
        """Return the record as JSON's types, without the named fields."""
        return {k: v for k, v in msgspec.to_builtins(self).items() if k not in without}

    def changed(self, **fields: object) -> Self:
        """Return a copy in which some fields are replaced."""
        return msgspec.structs.replace(self, **fields)
