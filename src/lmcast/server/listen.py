"""Opens the server's socket, and runs the server until a signal stops it."""

import contextlib
import signal
import socket
from collections.abc import Callable

from lmcast.errors import UsageError, needing_extra
from lmcast.server.models import Models

with needing_extra("serve", "fastapi starlette uvicorn llguidance prometheus-client", "serve"):
    import uvicorn

    from lmcast.server.app import make_app
    from lmcast.server.log import RequestLog
    from lmcast.server.service import Policy, Service

__all__ = ["Policy", "bind", "serve"]


def bind(host: str, port: int) -> socket.socket:
    """Return a bound socket. Call it before compiling, so that a busy port is reported at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            "127.0.0.1" if host == "localhost" else host, port, type=socket.SOCK_STREAM
        )[0]
        with contextlib.ExitStack() as on_failure:
            listener = on_failure.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            on_failure.pop_all()
    except (OSError, UnicodeError) as cause:
        raise UsageError(
            f"cannot listen on {host} at port {port}: {getattr(cause, 'strerror', cause)}; "
            "choose another --host or --port"
        ) from cause
    return listener


def serve(
    models: Models, listener: socket.socket, policy: Policy, note: Callable[[str], None]
) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests that have begun."""
    host, port = listener.getsockname()[:2]
    if policy.access.is_exposed and not policy.access.keys:
        note(f"warning: whoever can reach {host} can use this server; set --api-key")
    app = make_app(Service(models, policy), log := RequestLog())
    config = uvicorn.Config(app, ws="none", log_level="warning", access_log=False)
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has finished, which would end the process as failed.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # so that a client which never reads is dropped
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(policy.timeout * 1000))
    listener.listen(config.backlog)
    names = ", ".join(model.name for model in models.all)
    note(f"Serving {names} at http://{f'[{host}]' if ':' in host else host}:{port}")
    with log.writing():
        server.run([listener])
