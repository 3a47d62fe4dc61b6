"""Errors as OpenAI's API reports them."""

import logging
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from lmcast.errors import LmcastError, UsageError, explain
from lmcast.runtime.prompts import PromptTooLong

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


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
            param = ".".join(map(str, error.errors()[0]["loc"]))[:200]
            return ApiError(400, explain(error), None, param or None)
        case PromptTooLong():
            return ApiError(400, str(error), "context_length_exceeded")
        case UsageError():
            return ApiError(400, str(error))
        case HTTPException():
            return ApiError(error.status_code, error.detail)
        case LmcastError():
            return ApiError(500, str(error))
    logging.getLogger("lmcast").error("a request failed", exc_info=error)
    return ApiError(500, "the server failed; its log has the cause")
