"""A load test that keeps a server overloaded on every API, with clients that misbehave."""

import contextlib
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import lmcast
from benchmarks.bodies import STREAM_ENDS, is_whole_stream, random_body
from benchmarks.checkpoints import SMOL_135M, checkpoint
from benchmarks.contenders import Settings
from benchmarks.report import describe, print_table
from tests.serving import Server, serving

CLIENTS, QUEUE, MAX_BODY = 24, 8, 1_000_000

# The limit on memory growth from the second fifth of the run to the last. The first fifth is left
# out, because it fills the KV pool and the allocators.
MAX_GROWTH = 0.02

# Each of these spoils a request to any route.
WRONG = [{"stream": "often"}, {"model": 7}, {"prompt": [[1]] * 100_000}]
# The statuses that each kind of request may get. None means that the client reads no response.
EXPECTED = {
    "whole": {200, 503},
    "streamed": {200, 503},
    "hang-up": {None},
    "cut off": {None},
    "malformed": {400},
    "oversized": {413},
}


def run_load(minutes: float, settings: Settings) -> None:
    """Run the load test, print the outcomes, and exit with an error if any is a fault."""
    with tempfile.TemporaryDirectory() as bundle:
        lmcast.compile(
            checkpoint(SMOL_135M), bundle, context=1024, kv_tokens=2048, target=settings.target
        )
        limits = "--max-queue", QUEUE, "--max-body", MAX_BODY
        with (
            serving(bundle, "-t", settings.threads, "--lookup", *limits) as server,
            ThreadPoolExecutor(CLIENTS) as pool,
        ):
            end, memory = time.monotonic() + 60 * minutes, []
            clients = [pool.submit(_client, server, seed, end) for seed in range(CLIENTS)]
            while time.monotonic() < end:
                found = re.search(r"^process_resident\S+ (\S+)", server.fetch("/metrics")[1], re.M)
                memory.append(float(found[1]))
                time.sleep(1)
            outcomes = sum((client.result() for client in clients), Counter())
            server.wait_for("running_sequences", 0)
            held, generated = server.metric("used_blocks"), server.metric("generated_tokens_total")
            failed = server.metric('requests_total{status="500"}')

    fifths = [median(memory[len(memory) * i // 5 : len(memory) * (i + 1) // 5]) for i in range(5)]
    print(
        f"\n{describe(settings)}. {CLIENTS} clients for {minutes:g} minutes, "
        f"{generated:,.0f} tokens."
    )
    columns = sorted({(kind, status or 0) for _, kind, status in outcomes})
    rows = [
        [f"{kind} {status or ''}", *(str(outcomes[p, kind, status or None]) for p in STREAM_ENDS)]
        for kind, status in columns
    ]
    print_table(["Request and status", *STREAM_ENDS], rows)
    print(f"\nResident MB in each fifth: {', '.join(f'{size / 1e6:.1f}' for size in fifths)}")
    print(f"Blocks still held: {held:.0f}")
    faults = [f"{k} {path} got {s}" for path, k, s in outcomes if s not in EXPECTED[k]]
    faults += ["a request failed"] * bool(failed) + ["blocks leaked"] * bool(held)
    faults += ["memory grew"] * (fifths[-1] > fifths[1] * (1 + MAX_GROWTH))
    faults += [
        f"no {kind} request to {path} was answered"
        for path in STREAM_ENDS
        for kind in ("whole", "streamed")
        if not outcomes[path, kind, 200]
    ]
    if faults:
        sys.exit("; ".join(faults))


def _client(server: Server, seed: int, end: float) -> Counter:
    rng, outcomes = random.Random(seed), Counter()
    while time.monotonic() < end:
        (kind,) = rng.choices(list(EXPECTED), [4, 4, 3, 1, 2, 1])
        path = rng.choice(list(STREAM_ENDS))
        outcomes[path, kind, status := _request(server, rng, path, kind)] += 1
        time.sleep(rng.uniform(1, 3) if status == 503 else 0.1)
    return outcomes


def _request(server: Server, rng: random.Random, path: str, kind: str) -> int | None:
    is_stream = kind == "streamed" or (kind != "whole" and rng.random() < 0.5)
    body = random_body(path, rng, server.model) | {"stream": is_stream}
    data = json.dumps(body).encode()
    if kind == "malformed":
        cut = data[: rng.randrange(len(data))]
        data = rng.choice([cut, rng.randbytes(99), body | rng.choice(WRONG)])
    elif kind == "oversized":
        data += b" " * MAX_BODY
    if kind in ("hang-up", "cut off"):
        with contextlib.closing(server.send(path, data, promised=int(kind == "cut off"))):
            time.sleep(rng.uniform(0, 2))
        return None
    status, text = server.fetch(path, data)
    return 500 if status == 200 and is_stream and not is_whole_stream(path, text) else status
