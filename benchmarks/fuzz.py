"""A seeded fuzzer of every route's bodies, against a server whose memory is capped."""

import contextlib
import http.client
import json
import random
import resource
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil

import lmcast
from benchmarks.bodies import POOLING, QUERIES, STREAM_ENDS, random_body
from benchmarks.report import print_table
from tests.chat.templates import FAMILIES
from tests.pooling import write_pooler
from tests.reciting import RECITED, write_reciter
from tests.serving import Server, serving
from tests.vision import write_vision

CLIENTS, MEMORY_CAP, SLOWEST_HEALTH = 3, 2 << 30, 0.5
_MODELS = "thinker", "seer", "embed", "rerank"


def _nested(depth: int, wrap: Callable[[Any], Any]) -> Any:
    value: Any = {}
    for _ in range(depth):
        value = wrap(value)
    return value


def _chain(count: int) -> dict:
    links = {f"d{n}": {"properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": links}


# Values of every type, at and beyond the edges of what a field takes.
_ODD = [
    *(None, True, False, 0, -1, 1, 128, 2**31, 2**64, -(10**30), 0.5, 1e308, float("nan")),
    *("", " ", "\0", "\ud800", "<s>", "</think>", "data:,", "none", "assistant", "#", "😀" * 99),
    *([], [[]], [None], [""], [-1], ["a", 1], {}, {"": {}}, {"type": "text"}, {"$ref": "#"}),
    *({"type": []}, {"enum": []}, {"anyOf": [False]}, {"required": [1]}, {"properties": {"a": 1}}),
    *({"pattern": "(", "type": "string"}, {"maxItems": -1}, {"minLength": 10**12}, {"const": [{}]}),
]
# Values that are large, deep or costly, each of a size from 0 to 1.
_COSTLY: list[Callable[[float], Any]] = [
    lambda size: "<s>" * int(5e6**size),
    lambda size: "a, " * int(5e6**size),
    lambda size: '\\"' * int(3e6**size),
    lambda size: [[1]] * int(3e6**size),
    lambda size: [7] * int(5e6**size),
    lambda size: {str(n): 1 for n in range(int(1e6**size))},
    lambda size: _nested(int(400**size), lambda inner: [inner]),
    lambda size: _nested(int(100**size), lambda inner: {"allOf": [inner, {"items": {}}]}),
    lambda size: _chain(int(3000**size)),
    lambda size: {"properties": {f"p{n}": {} for n in range(int(9000**size))}},
    lambda size: {"type": "string", "pattern": "(a?)" * int(4e4**size)},
    lambda size: "root ::= " + '"a"? ' * int(4e4**size),
    lambda size: 'root ::= a\na ::= "b" ' + '"a"? ' * int(4e4**size),
]
_FIELDS = [
    *("stream", "n", "echo", "logprobs", "top_logprobs", "max_tokens", "stop", "suffix", "seed"),
    *("grammar", "json_schema", "format", "tools", "tool_choice", "continue_final_message"),
    *("ignore_eos", "keep_alive", "strict", "type", "name", "content", "reasoning_budget"),
    *("truncate", "dimensions", "top_n", "prompt_name", "max_tokens_per_doc"),
]


def run_fuzz(minutes: float, seed: int) -> None:
    """Run the fuzzer, print the outcomes, and exit with an error if any is a fault."""
    with tempfile.TemporaryDirectory() as name:
        folder, family = Path(name), FAMILIES["xml"]
        write_reciter(folder / "a", family.template, RECITED, (), family.tokens, context=4096)
        lmcast.compile(folder / "a", folder / "thinker", quant="f32")
        with warnings.catch_warnings(action="ignore"):  # that the context is past its own
            lmcast.compile(write_vision(folder / "b", "idefics3"), folder / "seer", context=4096)
        for task, case in {"embed": "gemma", "rerank": "bert-rerank"}.items():
            lmcast.compile(write_pooler(folder / case, case), folder / task)
        with (
            serving(*(folder / name for name in _MODELS), "-t", 1) as server,
            ProcessPoolExecutor(CLIENTS, get_context("fork")) as pool,
        ):
            resource.prlimit(server.process.pid, resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
            end, process = time.time() + 60 * minutes, psutil.Process(server.process.pid)
            given = server.port, server.key, end
            clients = [pool.submit(_client, *given, CLIENTS * seed + n) for n in range(CLIENTS)]
            waits, resident = [], 0
            while not all(client.done() for client in clients):
                start = time.perf_counter()
                _require_health(server)
                waits.append(time.perf_counter() - start)
                resident = max(resident, process.memory_info().rss)
                time.sleep(0.05)
            outcomes = sum((client.result() for client in clients), Counter())
            _report(outcomes, waits, resident)


def _require_health(server: Server) -> None:
    with contextlib.suppress(OSError, http.client.HTTPException):
        if server.fetch("/health")[0] == 200:
            return
    time.sleep(1)  # for the rest of its log
    last_words = "".join(line for line in server.log if " POST /" not in line)
    sys.exit(f"{last_words}The server has failed: status {server.process.poll()}")


def _report(outcomes: Counter, waits: list[float], resident: int) -> None:
    statuses = sorted({status for _, status in outcomes})
    rows = [[path, *(str(outcomes[path, s] or "") for s in statuses)] for path in _PATHS]
    print_table(["Route", *map(str, statuses)], rows)
    print(f"\n{outcomes.total():,} requests. The server took at most {resident >> 20} MiB.")
    print(f"The slowest of {len(waits):,} answers from /health: {max(waits):.3f} s")
    faults = [
        f"{path} gave {status}" for path, status in outcomes if status >= 500 and status != 503
    ]
    if max(waits) > SLOWEST_HEALTH:
        faults.append("/health was slow")
    if faults:
        sys.exit("; ".join(faults))


_PATHS = (*STREAM_ENDS, *QUERIES, *POOLING)


def _client(port: int, key: str, end: float, seed: int) -> Counter:
    """Send mutated requests until the `end`. Each client is a process, so none delays /health's."""
    server, rng, outcomes = Server(None, port, key), random.Random(seed), Counter()
    while time.time() < end:
        path = rng.choice(_PATHS)
        model = POOLING.get(path) or rng.choice(["thinker", "seer"])
        model = rng.choice(_MODELS) if rng.random() < 0.05 else model
        body = random_body(path, rng, model, model == "seer") | {"stream": rng.random() < 0.5}
        for _ in range(rng.choice([1, 1, 2, 4])):
            if _mutate(body, rng):
                break
        data = json.dumps(body).encode()
        if rng.random() < 0.03:
            at = rng.randrange(len(data))
            data = data[:at] + rng.randbytes(rng.randrange(3)) + data[at + rng.randrange(9) :]
        with contextlib.suppress(BrokenPipeError):  # a body over the limit is not read to its end
            status, text = server.fetch(path, data)
            if status == 200 and any(fault in text for fault in ('"server_error"', '"api_error"')):
                status = 500
            if status >= 500 and status != 503:
                print(f"{path} gave {status} for {data!r:.3000}", file=sys.stderr)
            outcomes[path, status] += 1
    return outcomes


def _mutate(body: dict, rng: random.Random) -> bool:
    """Replace, remove, repeat or add one value, anywhere in a body.

    Return whether that made it large. Two such changes would multiply, beyond any memory.
    """
    containers, places = [body], []
    while containers and len(places) < 200:
        container = containers.pop(0)
        keys = (
            list(container)[:30] if isinstance(container, dict) else range(min(9, len(container)))
        )
        places += [(container, key) for key in keys]
        containers += [container[key] for key in keys if isinstance(container[key], dict | list)]
    container, key = rng.choice(places or [(body, "model")])
    is_costly = rng.random() < 0.15
    value = (
        rng.choice(_COSTLY)(rng.random()) if is_costly else json.loads(json.dumps(rng.choice(_ODD)))
    )
    match rng.choice(["replace", "replace", "add", "add", "remove", "repeat"]):
        case "remove" if places:
            del container[key]
        case "repeat" if isinstance(container, list) and len(json.dumps(container[key])) < 3000:
            container += [container[key]] * int(5000 ** rng.random())
            return True
        case "add":
            (container if isinstance(container, dict) else body)[rng.choice(_FIELDS)] = value
        case _:
            container[key] = value
    return is_costly
