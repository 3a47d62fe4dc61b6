"""A worker's main loop, which answers each line of JSON on standard input with another.

The runtime's options arrive as JSON in the first argument, and the first reply describes it.
`{"prompts": [ids, ...], "tokens": n}` is answered with the seconds of prefill and of decode, and
`{"ids": ids, "path": file}` saves the logits of every position. `{"texts": texts, "path": file}`
saves an embedder's vectors, and is answered with the seconds that they took.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Protocol

import numpy as np


class Runtime(Protocol):
    """A loaded model. One that the quality command scores also has `logits(ids)`."""

    version: str
    size: int

    def run(self, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
        """Generate greedily. Return the seconds to the first new token, and those of the rest."""


def serve(load: Callable[..., Runtime]) -> None:
    """Load the runtime, then answer requests until standard input closes."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What a library prints must not pass for a reply.

    def reply(message: object) -> None:
        _wait_until_idle()
        print(json.dumps(message), file=replies, flush=True)

    runtime = load(**json.loads(sys.argv[1]))
    reply({"version": runtime.version, "size": runtime.size})
    for request in map(json.loads, sys.stdin):
        if "prompts" in request:
            reply(runtime.run(**request))
        elif "texts" in request:
            start = time.perf_counter()
            vectors = runtime.embed(request["texts"])  # type: ignore[attr-defined]
            seconds = time.perf_counter() - start
            np.save(request["path"], vectors)
            reply(seconds)
        else:
            np.save(request["path"], runtime.logits(request["ids"]))  # type: ignore[attr-defined]
            reply(None)


def _wait_until_idle() -> None:
    """Wait until the runtime's threads stop spinning, or they would slow the next contender."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.05)
        if time.process_time() - before < 0.001:
            return
    sys.exit("This runtime still spins after five idle seconds, so no timing beside it is fair.")
