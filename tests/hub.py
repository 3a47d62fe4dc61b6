"""A stand-in for the Hugging Face hub on loopback, which can fail in the ways that mirrors do."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

COMMIT = "a" * 40


@dataclass
class Hub:
    """A fake hub with one repository, `acme/tiny`, which holds a folder's files."""

    folder: object
    commit: str = COMMIT
    lists: bool = True  # whether it can list a commit
    serves_commits: bool = True  # whether it serves files by commit, and not only from `main`
    names_errors: bool = True  # whether a header names each error, as on the real hub
    branches: dict = field(default_factory=dict)  # the commit of each one beside `main`
    failures: dict = field(default_factory=dict)  # by file name: a status and an error's name
    asked: list = field(default_factory=list)  # the path of each request

    def answer(self, path):
        """Return the status, the headers and the body of the response to a path."""
        self.asked.append(path)
        if found := re.fullmatch(r"/acme/tiny/resolve/([^/]+)/(.+)", path):
            revision, name = map(unquote, found.groups())
            if name in self.failures:
                return self._error(*self.failures[name])
            if revision != "main" and not self.serves_commits:
                return 404, {}, b""
            if not (commit := self._commit_of(revision)):
                return self._error(404, "RevisionNotFound")
            if not (self.folder / name).is_file():
                return self._error(404, "EntryNotFound")
            content = (self.folder / name).read_bytes()
            tag = hashlib.sha256(content).hexdigest()
            return 200, {"X-Repo-Commit": commit, "ETag": f'"{tag}"'}, content
        if found := re.match(r"/api/models/acme/tiny(?:/\w+/([^/]+))?", path):
            if not self._commit_of(unquote(found[1] or "main")):
                return self._error(404, "RevisionNotFound")
            return (200, {}, self._listing(path)) if self.lists else (404, {}, b"")
        return self._error(401, "RepoNotFound") if self.names_errors else (403, {}, b"")

    def _commit_of(self, revision):
        named = self.branches | {"main": self.commit}
        return revision if len(revision) == 40 else named.get(revision)

    def _error(self, status, name):
        named = {"X-Error-Code": name, "X-Repo-Commit": self.commit}
        return status, named if name and self.names_errors else {}, b""

    def _listing(self, path):
        files = {
            file.relative_to(self.folder).as_posix(): file.stat().st_size
            for file in self.folder.rglob("*")
            if file.is_file()
        }
        if "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": size, "oid": "0" * 40}
                for name, size in files.items()
            ]
            return json.dumps(entries).encode()
        siblings = [{"rfilename": name} for name in files]
        return json.dumps({"id": "acme/tiny", "sha": self.commit, "siblings": siblings}).encode()


@contextmanager
def serving_hub(hub, cache):
    """Serve `hub` on the loopback, and point the hub's client at it and at `cache`."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            status, headers, content = hub.answer(self.path.partition("?")[0])
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        pytest.MonkeyPatch.context() as p,
    ):
        address = f"http://127.0.0.1:{server.server_port}"
        p.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        p.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        p.setattr(constants, "HF_HUB_CACHE", str(cache))
        p.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        p.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield hub
        finally:
            server.shutdown()
