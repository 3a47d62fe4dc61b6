"""The middleware that enforces a server's `Access`. It runs before routing, so it covers all paths.

Starlette's `TrustedHostMiddleware` would answer 400 in plain text, and its `CORSMiddleware` only
hides an answer from a foreign page, after the request has run. So this module does the refusing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from lmcast.server.access import Access
from lmcast.server.apis import error_body
from lmcast.server.errors import ApiError
from lmcast.server.page import PAGE_FOLDER

_OPEN_PATHS = ("/", "/health")
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def guards(access: Access) -> list[Middleware]:
    """Return the middleware, outermost first. A CORS preflight is answered before the key check."""
    cors = Middleware(
        CORSMiddleware,
        allow_origins=access.origins,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["Retry-After"],
    )
    return [
        Middleware(_Guard, partial(_check_host_and_origin, access)),
        *([cors] if access.origins else []),
        *([Middleware(_Guard, partial(_check_key, access))] if access.keys else []),
    ]


def client_keys(headers: Headers) -> list[str]:
    """Return the keys that a request has, as a bearer token or in Anthropic's header."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = (
        bearer.strip() if scheme.lower() == "bearer" else "",
        headers.get("x-api-key", "").strip(),
    )
    return sorted(set(filter(None, keys)))


def error_response(error: ApiError, scope: Scope) -> JSONResponse:
    """Return an error in the form of the API that a request belongs to."""
    body = error_body(error, scope["path"], "anthropic-version" in Headers(scope=scope))
    return JSONResponse(body, error.status, _ERROR_HEADERS.get(error.status))


@dataclass(frozen=True)
class _Guard:
    """Middleware that answers with the error that `check` returns, or passes the request on."""

    app: ASGIApp
    check: Callable[[Scope], ApiError | None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self.check(scope) if scope["type"] == "http" else None
        await (error_response(error, scope) if error else self.app)(scope, receive, send)


def _check_host_and_origin(access: Access, scope: Scope) -> ApiError | None:
    """Return a 403 for a request with an untrusted `Host` or `Origin`, or else None.

    A server with API keys relies on them instead, except for the origin of a CORS preflight, which
    never carries a key.
    """
    headers = Headers(scope=scope)
    host, origin = headers.get("host"), headers.get("origin")
    is_preflight = scope["method"] == "OPTIONS" and "access-control-request-method" in headers
    if not access.keys and host is not None and not access.accepts_host(host):
        message = f"this server is not known as {host!r:.80}; start it with --allow-host NAME"
        return ApiError(403, message, "host_not_allowed")
    needs_trust = is_preflight or not access.keys
    if needs_trust and origin is not None and not access.accepts_origin(origin, host or ""):
        message = f"pages of {origin!r:.80} may not use this server; start it with --cors ORIGIN"
        return ApiError(403, message, "origin_not_allowed")
    return None


def _check_key(access: Access, scope: Scope) -> ApiError | None:
    """Return a 401 if the path needs an API key and the request has no valid one, or else None."""
    keys = client_keys(Headers(scope=scope))
    is_right = any(access.accepts_key(key.encode("latin-1")) for key in keys)
    if is_right or scope["path"] in _OPEN_PATHS or scope["path"].startswith(PAGE_FOLDER):
        return None
    message = (
        "the API key is wrong or missing; send 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
    )
    return ApiError(401, message, "invalid_api_key")
