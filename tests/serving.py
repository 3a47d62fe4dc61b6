"""Starts a real `lmcast serve` process on a free loopback port, and sends requests to it."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field

import openai

_REQUEST = re.compile(r"\S+ [\d.]+ [A-Z]+ \S+ \d{3} [\d.]+s( \w+=\S+)*\n")


@dataclass
class Server:
    """A running server, with an OpenAI client for it."""

    process: subprocess.Popen
    port: int
    key: str | None
    log: list[str] = field(default_factory=list)  # the lines that it has written since it started

    def __post_init__(self):
        self.url = f"http://127.0.0.1:{self.port}"
        key = self.key or "none"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)
        self.model = self.client.models.list().data[0].id

    def chat(self, content, **fields):
        messages = content if isinstance(content, list) else [{"role": "user", "content": content}]
        return self.client.chat.completions.create(
            **{"model": self.model, "messages": messages} | fields
        )

    def complete(self, prompt, **fields):
        return self.client.completions.create(model=self.model, prompt=prompt, **fields)

    def send(self, path, body=None, key=True, promised=0, headers=(), method=None):
        """Send a request, and return the open connection.

        The Content-Length is `promised` bytes too large, as if the body were cut off.
        """
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        defaults = {"Authorization": f"Bearer {self.key}"} if key and self.key else {}
        defaults |= {"Content-Length": len(data) + promised} if promised else {}
        method = method or ("GET" if body is None else "POST")
        connection.request(method, path, data, defaults | dict(headers))
        return connection

    def fetch(self, *request, **more):
        """Send a request, and return the response's status and text."""
        with contextlib.closing(self.send(*request, **more)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name):
        """Return the value of the metric `lmcast_NAME`, or 0 if it has none yet."""
        found = re.search(rf"^lmcast_{re.escape(name)} (.+)$", self.fetch("/metrics")[1], re.M)
        return float(found[1]) if found else 0

    def wait_for(self, name, value):
        """Wait up to a minute for a metric to reach a value."""
        deadline = time.monotonic() + 60
        while self.metric(name) != value:
            assert time.monotonic() < deadline, f"{name} is {self.metric(name)}, not {value}"
            time.sleep(0.01)


@contextlib.contextmanager
def serving(model, *options, key="secret", python=sys.executable, status=0):
    """Yield a `Server` for a model. If it logs anything but requests, the test fails."""
    keys = ["--api-key", key] if key else []
    command = [python, "-m", "lmcast", "serve", model, "--port", 0, *keys, *options]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = []
            while not (found := re.search(r"at http://127.0.0.1:(\d+)", "".join(lines[-1:]))):
                lines.append(process.stderr.readline())
                assert lines[-1], "".join(lines)
            server = Server(process, int(found[1]), key or os.getenv("LMCAST_API_KEY"))
            reader = threading.Thread(target=server.log.extend, args=[process.stderr], daemon=True)
            reader.start()
            yield server
            process.terminate()
            assert process.wait(60) == status
            reader.join()
            assert [line for line in server.log if not _REQUEST.fullmatch(line)] == []
        finally:
            process.kill()
