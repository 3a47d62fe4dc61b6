"""Errors as OpenAI's API reports them."""

import logging
import re
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from lmcast.errors import LmcastError, OptionError, UsageError, explain_finding
from lmcast.runtime.prompts import PromptTooLong

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}

# Pydantic's name for one of a field's forms, such as `list[int]`.
_FORM = re.compile(r".*\[.*|(constrained-)?str")


class ApiError(LmcastError):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def body(self) -> dict[str, Any]:
        type = "invalid_request_error" if self.status < 500 else "server_error"
        message = str(self)[:2000].encode(errors="replace").decode()
        return {"error": {"message": message, "type": type, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, _HEADERS.get(self.status))


def api_error(error: BaseException) -> ApiError:
    match error:
        case ApiError():
            return error
        case ValidationError():
            return _invalid(error)
        case PromptTooLong():
            return ApiError(400, str(error), "context_length_exceeded")
        case OptionError():
            return ApiError(400, str(error), param=error.option)
        case UsageError():
            return ApiError(400, str(error))
        case HTTPException():
            return ApiError(error.status_code, error.detail)
        case LmcastError():
            return ApiError(500, str(error))
    logging.getLogger("lmcast").error("a request failed", exc_info=error)
    return ApiError(500, "the server failed; its log has the cause")


def _invalid(error: ValidationError) -> ApiError:
    """Where a field has several forms, the one that fitted furthest is the one that was meant."""
    findings = error.errors()
    for finding in findings:
        finding["loc"] = tuple(part for part in finding["loc"] if not _FORM.fullmatch(str(part)))
    meant = max(findings, key=lambda finding: len(finding["loc"]))
    return ApiError(
        400, explain_finding(meant), None, ".".join(map(str, meant["loc"]))[:200] or None
    )
