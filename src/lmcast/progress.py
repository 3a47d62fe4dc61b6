"""Runs work in parallel, with a progress bar on standard error."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from rich import progress
from rich.console import Console

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Workers:
    """Runs work on `jobs` threads, and shows its progress if `show` is set."""

    jobs: int
    show: bool = False

    def map(
        self, title: str, work: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Return `work(item)` for each item, in order. A failure cancels what has not started."""
        pool = ThreadPoolExecutor(self.jobs)
        try:
            with self._bar(title) as bar:
                return list(bar.track(pool.map(work, items), total=len(items)))
        finally:
            pool.shutdown(cancel_futures=True)

    def track(self, title: str, items: Iterable[Item], count: int | None = None) -> Iterator[Item]:
        """Yield the items one by one under a progress bar. An iterator needs their `count`."""
        with self._bar(title) as bar:
            yield from bar.track(items, count)

    def note(self, text: str) -> None:
        """Print a line to standard error, if progress is being shown."""
        if self.show:
            print(text, file=sys.stderr)

    def _bar(self, title: str) -> progress.Progress:
        return progress.Progress(
            progress.TextColumn(f"{title:<18}"),
            progress.BarColumn(bar_width=30),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            console=Console(stderr=True, quiet=not self.show),
            disable=not self.show,
            redirect_stdout=False,
        )
