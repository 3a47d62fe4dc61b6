"""A server's settings, and the state that all of its requests share."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from lmcast.server.access import Access
from lmcast.server.bodies import Bodies
from lmcast.server.metrics import Metrics
from lmcast.server.models import Models


@dataclass(frozen=True)
class Policy:
    """A server's settings: the access rules and the limits on requests."""

    access: Access
    max_body: int = 16 << 20  # bytes
    max_queue: int = 64  # how many requests may wait for one model while its batch is full
    timeout: float = 60  # seconds for a client to send its body, or to read part of an answer


class Service:
    """The state that all requests share: the models, the worker threads and the metrics."""

    def __init__(self, models: Models, policy: Policy) -> None:
        self.models, self.policy, self.metrics = models, policy, Metrics(models)
        self.bodies, self.threads = Bodies(policy.max_body, policy.timeout), Threads()


class Threads:
    """The threads for work that would stall the event loop.

    Each kind of slow work has its own, so that a plain request never waits for any of it.
    """

    def __init__(self) -> None:
        self.plain = ThreadPoolExecutor(2)  # short prompts with no grammar
        self.heavy = ThreadPoolExecutor(2)  # long prompts, and grammars
        self.images = ThreadPoolExecutor(1)  # one at a time, since they take much memory
        self.json = ThreadPoolExecutor(1)  # large bodies and large replies

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        for threads in vars(self).values():
            threads.shutdown(cancel_futures=True)
