"""The middleware that enforces a server's `Access`. It precedes routing, so no route is left out.

Starlette's `TrustedHostMiddleware` would answer 400 in plain text, and its `CORSMiddleware` only
hides an answer from a foreign page, after the request has run. So the refusals are made here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from lmcast.server.access import Access
from lmcast.server.errors import ApiError

_OPEN_PATHS = ("/", "/health")


def guards(access: Access) -> list[Middleware]:
    """The outermost is first. A preflight is answered before a key is asked for."""
    cors = Middleware(
        CORSMiddleware,
        allow_origins=access.origins,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["Retry-After"],
    )
    return [
        Middleware(_Guard, partial(_foreign_site, access)),
        *([cors] if access.origins else []),
        *([Middleware(_Guard, partial(_wrong_key, access))] if access.keys else []),
    ]


def credentials(headers: Headers) -> tuple[str, str]:
    """The scheme of the `Authorization` header, in lower case, and the key that follows it."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return scheme.lower(), key.strip()


@dataclass(frozen=True)
class _Guard:
    """Answers with the error that `refusal` finds in a request, or else passes the request on."""

    app: ASGIApp
    refusal: Callable[[Scope], ApiError | None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self.refusal(scope) if scope["type"] == "http" else None
        await (error.response() if error else self.app)(scope, receive, send)


def _foreign_site(access: Access, scope: Scope) -> ApiError | None:
    """A key is proof enough, except in a preflight, which never carries one."""
    headers = Headers(scope=scope)
    host, origin = headers.get("host"), headers.get("origin")
    is_preflight = scope["method"] == "OPTIONS" and "access-control-request-method" in headers
    if not access.keys and host is not None and not access.knows_host(host):
        message = f"this server is not known as {host!r:.80}; start it with --allow-host NAME"
        return ApiError(403, message, "host_not_allowed")
    needs_trust = is_preflight or not access.keys
    if needs_trust and origin is not None and not access.knows_origin(origin, host or ""):
        message = f"pages of {origin!r:.80} may not use this server; start it with --cors ORIGIN"
        return ApiError(403, message, "origin_not_allowed")
    return None


def _wrong_key(access: Access, scope: Scope) -> ApiError | None:
    scheme, key = credentials(Headers(scope=scope))
    is_right = access.knows_key(key.encode("latin-1")) and scheme == "bearer"
    if is_right or scope["path"] in _OPEN_PATHS:
        return None
    message = "the API key is wrong or missing; send it as 'Authorization: Bearer KEY'"
    return ApiError(401, message, "invalid_api_key")
