"""A server's settings, and the state that all of its requests share."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from lmcast.server.access import Access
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
        # Images take seconds and much memory to encode, so requests with images are prepared one at
        # a time, in a thread that requests with only text never wait for.
        self.text_threads, self.image_threads = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
