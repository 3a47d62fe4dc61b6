"""Opens the server's socket, and runs the server until a signal stops it."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType

from lmcast.errors import UsageError, needing_extra
from lmcast.server.models import Models

with needing_extra("serve", "fastapi starlette uvicorn llguidance prometheus-client", "serve"):
    import uvicorn

    from lmcast.server.app import make_app
    from lmcast.server.connections import Connections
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
    # The tokenizer's own threads would compete with the model's. The default interval would add
    # 5 ms to each step while a worker thread runs Python.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    sys.setswitchinterval(0.0005)
    connections = Connections(make_app(Service(models, policy), log := RequestLog()))
    server = _Server(connections, listener)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # so that a client which never reads is dropped
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(policy.timeout * 1000))
    listener.listen(server.config.backlog)
    names = ", ".join(model.name for model in models.all)
    note(f"Serving {names} at http://{f'[{host}]' if ':' in host else host}:{port}")
    with log.writing():
        server.run([])


class _Server(uvicorn.Server):
    """A server whose connections are accepted by `Connections`, which can limit them."""

    def __init__(self, connections: Connections, listener: socket.socket) -> None:
        config = uvicorn.Config(
            connections, ws="none", proxy_headers=False, log_level="error", access_log=False
        )
        super().__init__(config)
        self._connections, self._listener = connections, listener

    async def main_loop(self) -> None:
        kind: Callable[..., asyncio.Protocol] = self.config.http_protocol_class
        protocol = partial(kind, config=self.config, server_state=self.server_state, app_state={})
        accepting = asyncio.create_task(self._connections.accept(self._listener, protocol))
        try:
            await super().main_loop()
        finally:
            accepting.cancel()
            await asyncio.wait([accepting])
            self._listener.close()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begin to shut down or, on a second signal, end the process at once."""
        if self.should_exit:
            os.write(sys.stderr.fileno(), b"Stopped without finishing the running requests.\n")
            os._exit(128 + sig)
        self.should_exit = True
