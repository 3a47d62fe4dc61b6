"""Converts exceptions to errors with an HTTP status. Each API gives them its own body."""

import logging
import re

from pydantic import ValidationError

from lmcast.errors import LmcastError, OptionError, UsageError, explain_finding
from lmcast.runtime.lengths import PromptTooLong
from lmcast.runtime.prompts import TooManyImages

# The name that Pydantic gives to a member of a union in an error's location, such as `list[int]`.
_UNION_MEMBER = re.compile(r".*\[.*|(constrained-)?str|bool|int|float")


class ApiError(LmcastError):
    """An error with an HTTP status, and with the `code` and `param` of OpenAI's error body."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message[:2000].encode(errors="replace").decode())
        self.status, self.code, self.param = status, code, param


def api_error(error: BaseException) -> ApiError:
    """Return the HTTP error for an exception. An unexpected one is logged, and becomes a 500."""
    match error:
        case ApiError():
            return error
        case ValidationError():
            return _invalid_body(error)
        case PromptTooLong():
            return ApiError(400, str(error), "context_length_exceeded")
        case TooManyImages():
            return ApiError(400, str(error), "too_many_images")
        case MemoryError():
            return ApiError(503, "the server is out of memory; try again shortly", "out_of_memory")
        case OptionError():
            return ApiError(400, str(error), param=error.option)
        case UsageError():
            return ApiError(400, str(error))
        case LmcastError():
            return ApiError(500, str(error))
    logging.getLogger("lmcast").error("a request failed", exc_info=error)
    return ApiError(500, "the server failed; its log has the cause")


def _invalid_body(error: ValidationError) -> ApiError:
    """Return a 400 for the finding that lies deepest in the body.

    A union reports a finding for each of its members. The member that matched furthest is most
    likely the one that the client meant.
    """
    findings = error.errors()
    for finding in findings:
        finding["loc"] = tuple(
            part for part in finding["loc"] if not _UNION_MEMBER.fullmatch(str(part))
        )
    deepest = max(findings, key=lambda finding: len(finding["loc"]))
    return ApiError(
        400, explain_finding(deepest), None, ".".join(map(str, deepest["loc"]))[:200] or None
    )
