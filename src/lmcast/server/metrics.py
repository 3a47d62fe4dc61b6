"""The Prometheus metrics that `/metrics` shows."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from lmcast.runtime.managers.manager import BlockUse
from lmcast.runtime.scheduler import Scheduler
from lmcast.server.jobs import Job
from lmcast.server.models import Models

_BUCKET_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    """The counters, histograms and gauges of one server."""

    def __init__(self, models: Models) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"lmcast_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"lmcast_{name}", text, buckets=_BUCKET_SECONDS, registry=registry)

        def gauge(name: str, text: str, read: Callable[[], int]) -> None:
            Gauge(f"lmcast_{name}", text, registry=registry).set_function(read)

        def schedulers() -> list[Scheduler]:
            return [model.runner.engine.scheduler for model in models.all if model.runner]

        def uses() -> list[BlockUse]:
            return [manager.use for scheduler in schedulers() for manager in scheduler.managers]

        self.requests = counter(
            "requests",
            "Requests that run a model, by HTTP status; 499 means the client hung up.",
            "status",
        )
        self._prompt = counter("prompt_tokens", "Tokens in prompts.")
        self._cached = counter(
            "cached_tokens", "Prompt tokens that were found in the prefix cache."
        )
        self._generated = counter("generated_tokens", "Tokens generated for answers.")
        self._drafted = counter("draft_tokens", "Draft tokens that speculative decoding proposed.")
        self._accepted = counter("accepted_draft_tokens", "Draft tokens that were accepted.")
        self._first_token_time = histogram(
            "first_token_seconds", "Time from a request's arrival to its first token."
        )
        self._request_time = histogram(
            "request_seconds", "Time from a request's arrival to its end."
        )
        gauge("loaded_models", "Models that are in memory.", lambda: len(schedulers()))
        gauge(
            "running_sequences",
            "Sequences that have a slot in the batch.",
            lambda: sum(len(scheduler.running) for scheduler in schedulers()),
        )
        gauge(
            "waiting_sequences",
            "Sequences that wait for a slot.",
            lambda: sum(len(scheduler.waiting) for scheduler in schedulers()),
        )
        gauge(
            "blocks",
            "Blocks in the KV cache and all other state.",
            lambda: sum(use.total for use in uses()),
        )
        gauge(
            "used_blocks",
            "Blocks that running sequences hold.",
            lambda: sum(use.used for use in uses()),
        )
        gauge(
            "cached_blocks",
            "Blocks that no sequence holds, and that the prefix cache keeps.",
            lambda: sum(use.cached for use in uses()),
        )

    def record_texts(self, tokens: int, seconds: float) -> None:
        """Count a request that has embedded or reranked texts."""
        self._prompt.inc(tokens)
        self._request_time.observe(seconds)

    def record(self, job: Job, start: float, end: float) -> None:
        """Count the tokens and times of a request that has ended."""
        self._prompt.inc(job.prompt_tokens)
        self._cached.inc(job.cached_tokens)
        self._generated.inc(job.generated_tokens)
        self._drafted.inc(sum(g.drafted for g in job.generations))
        self._accepted.inc(sum(g.accepted for g in job.generations))
        if times := [g.first_token_time for g in job.generations if g.first_token_time]:
            self._first_token_time.observe(min(times) - start)
        self._request_time.observe(end - start)
