"""The chat page: the files beside this one, which a browser runs as they are."""

from importlib import resources
from pathlib import PurePath

from starlette.responses import Response

from lmcast.server.errors import ApiError

PAGE_FOLDER = "/page/"

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".txt": "text/plain"}
# The page can load nothing from elsewhere, and no text can become a script or markup in it.
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def page_files() -> dict[str, bytes]:
    """Return the content of each of the page's files, by its name."""
    files = resources.files(__package__).iterdir()
    return {file.name: file.read_bytes() for file in files if PurePath(file.name).suffix in _TYPES}


def page_response(files: dict[str, bytes], name: str) -> Response:
    if name not in files:
        raise ApiError(404, f"the chat page has no file {name!r:.80}")
    return Response(files[name], headers=_HEADERS, media_type=_TYPES[PurePath(name).suffix])
