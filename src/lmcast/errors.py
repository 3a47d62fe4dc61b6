"""The errors that a user can put right. Each message names the cause and, if known, the remedy."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError
    from pydantic_core import ErrorDetails


class LmcastError(Exception):
    """The base of every error that lmcast raises on purpose."""


class SourceError(LmcastError):
    """A checkpoint is missing, damaged or not supported."""


class Unreachable(SourceError):
    """The hub did not answer, and what was asked for is not in its client's cache."""


class BundleError(LmcastError):
    """A bundle is missing, damaged or cannot run on this machine."""


class DeviceError(LmcastError):
    """A device is missing, is out of memory, or has failed. Other devices can still be used."""


class Unsuited(DeviceError):
    """A bundle was compiled for other hardware than its device has here, and needs a rebuild."""


class UsageError(LmcastError, ValueError):
    """An option or a prompt is not valid."""


class OptionError(UsageError):
    """One option is not valid. `option` is its name, which the server reports as `param`."""

    def __init__(self, option: str, message: str) -> None:
        super().__init__(message)
        self.option = option


@contextlib.contextmanager
def needing_extra(extra: str, packages: str, purpose: str) -> Iterator[None]:
    """Turn an ImportError in the block into an error that says which extra to install."""
    try:
        yield
    except ImportError as cause:
        raise LmcastError(
            f"{purpose} needs {cause.name or packages}; install lmcast's `{extra}` extra, "
            f"or run `pip install {packages}`"
        ) from cause


@contextlib.contextmanager
def naming(item: str | None) -> Iterator[None]:
    """Have a UsageError in the block begin with which of several inputs it is about."""
    try:
        yield
    except UsageError as error:
        error.args = (f"in {item}, {error}",) if item else error.args
        raise


def explain(error: "ValidationError") -> str:
    """Return Pydantic's validation errors as one line that names each field."""
    return "; ".join(map(explain_finding, error.errors()))


def explain_finding(finding: "ErrorDetails") -> str:
    """Return one of Pydantic's validation errors as a phrase that names the field."""
    field = ".".join(str(part) for part in finding["loc"])
    message = finding["msg"].removeprefix("Value error, ")
    reason = message[0].lower() + message[1:]
    if finding["type"] == "missing":
        return f"{field} is missing"
    if finding["type"] == "extra_forbidden":
        return f"{field} is not known"
    if field and isinstance(finding["input"], dict):
        return f"in {field}, {reason}"
    return f"{field} is {finding['input']!r:.80} ({reason})" if field else message
