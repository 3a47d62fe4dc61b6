"""The group of MPI ranks: starting them, waiting for them, and noticing when one has died."""

import atexit
import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lmcast.errors import DeviceError, UsageError, needing_extra
from lmcast.native import host
from lmcast.runtime.ranks.launcher import (
    end,
    is_alive,
    keep_to_loopback,
    launch,
    prefer_shared_memory,
)

if not host.launched_ranks():
    prefer_shared_memory()
# MPICH's `mpiexec` says how many of its ranks are on this host.
if host.launched_ranks() in (0, int(os.environ.get("MPI_LOCALNRANKS", 0))):
    keep_to_loopback()

with needing_extra("mpi", "mpi4py mpich", "a bundle with shards"):
    import mpi4py

    mpi4py.rc.finalize = False  # it would wait for a rank that is gone
    try:
        from mpi4py import MPI
    except RuntimeError as cause:  # it has found no MPI library
        raise ImportError(name="mpich") from cause

_yield = getattr(os, "sched_yield", lambda: time.sleep(0))
_open_groups: set["RankGroup"] = set()


class _Job:
    """The state of MPI itself, which is global to the process."""

    is_taken = False  # whether the launcher's ranks have been given a model
    is_broken = False  # whether a rank has died, after which MPI cannot be used or finalised


class RankGroup:
    """The ranks that run one sharded bundle, as seen from one of them.

    If a rank dies, a launcher such as `mpiexec` ends the job. Spawned ranks watch each other.
    """

    def __init__(self, comm: MPI.Intracomm, parent: MPI.Intercomm | None = None) -> None:
        self.comm, self.rank, self.size, self._parent = comm, comm.rank, comm.size, parent
        self.failure: str | None = None
        self._refusal: BaseException | None = None  # why the ranks have agreed to stop
        self.on_close: Callable[[], object] = lambda: None
        self._everyone = comm.allgather((socket.gethostname(), os.getpid(), host.allowed_cpus()))
        self._neighbours = [peer for peer in self._everyone if peer[0] == socket.gethostname()]
        self.ordinal = self._neighbours.index(self._everyone[self.rank])
        _open_groups.add(self)

    @classmethod
    def launched(cls) -> "RankGroup":
        """Return the group of the ranks that the user's `mpiexec` or Slurm has started."""
        if _Job.is_taken:
            raise UsageError(
                "the ranks of one job run one model with shards, and no draft with any"
            )
        _Job.is_taken = True
        return cls(MPI.COMM_WORLD.Dup())

    @classmethod
    def spawn(cls, ranks: int, arguments: Sequence[str]) -> "RankGroup":
        """Become the first rank, and start the others on this host, each running `follower`."""

        def meet() -> RankGroup:
            children = MPI.COMM_SELF.Accept(port)
            MPI.Close_port(port)
            return cls(children.Merge(False), children)

        if _Job.is_broken:
            raise DeviceError(
                "MPI cannot start ranks again after one has died; start a new process"
            )
        follower = [sys.executable, "-P", "-m", "lmcast.runtime.ranks.follower", str(os.getpid())]
        _Job.is_broken = True
        try:
            port = MPI.Open_port()
            group = launch([*follower, port, *arguments], ranks - 1, meet)
        except MPI.Exception as cause:
            message = f"MPI cannot start the ranks; run this under `mpiexec -n {ranks}`"
            raise DeviceError(message) from cause
        _Job.is_broken = False
        return group

    @classmethod
    def spawned(cls, port: str) -> "RankGroup":
        """Join the first rank, which has spawned this one and waits at an MPI port."""
        parent = MPI.COMM_WORLD.Connect(port)
        return cls(parent.Merge(True), parent)

    def default_threads(self) -> int:
        """Return this rank's share of the cores, among the ranks that may use the same ones."""
        _, _, local_cpus = self._everyone[self.rank]
        sharing = sum(bool(local_cpus & cpus) for _, _, cpus in self._neighbours)
        return max(1, host.default_threads() // sharing)

    def agree(self, error: str | None, identity: object = None) -> None:
        """Stop all the ranks if any has an error, or if their bundles' identities differ.

        The first rank then raises DeviceError with the reason, and the others exit.
        """
        if self._refusal:
            raise self._refusal
        self.wait(self.comm.Ibarrier(), awake=0)
        said = self.comm.allgather((error, identity))
        reasons = [f"on rank {rank}, " * bool(rank) + e for rank, (e, _) in enumerate(said) if e]
        reasons += [
            f"rank {rank} has another bundle than rank 0; give all the same one"
            for rank, (_, other) in enumerate(said)
            if other != said[0][1]
        ]
        if reasons:
            self.close()
            self._refusal = SystemExit(1) if self.rank else DeviceError(reasons[0])
            raise self._refusal

    def exchange(self, own: bytes) -> list[bytes]:
        """Return every rank's bytes. If one has failed before it got here, stop as `agree` does."""
        self.agree(None)
        return self.comm.allgather(bytes(own))

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Wrap work that the other ranks wait for, and end the group if it raises."""
        try:
            yield
        except BaseException as cause:
            self.failure = self.lost() or f"rank {self.rank} has failed: {cause!r}"
            self.close()
            raise

    def wait(self, request: MPI.Request, awake: float = 1) -> None:
        """Wait for an MPI request. Raise DeviceError if a rank dies meanwhile.

        For the first `awake` seconds it only yields its core between tests, and after that it
        sleeps.
        """
        start = None
        while not request.Test():
            start = start or time.perf_counter()
            if (waited := time.perf_counter() - start) < awake:
                _yield()
            elif lost := self.lost():
                raise DeviceError(lost)
            else:
                time.sleep(min(waited / 100, 0.003))

    def lost(self) -> str | None:
        """Return why the group cannot go on, or None if it can."""
        for rank, (_, process, _) in enumerate(self._everyone if self._parent else ()):
            if not self.failure and not is_alive(process):
                self.failure = f"rank {rank} (process {process}) has ended, so the others stop"
        return self.failure

    def close(self) -> None:
        """Leave the group in good order or, if it has failed, end the other ranks."""
        if self not in _open_groups:
            return
        if self.lost():
            self._abandon()
        else:
            self.on_close()
            self.comm.Free()
            if self._parent:
                self._parent.Disconnect()
        _open_groups.discard(self)
        self._parent = None

    def _abandon(self) -> None:
        _Job.is_broken = True
        if not self._parent:
            print(f"error: {self.failure}", file=sys.stderr, flush=True)
            self.comm.Abort(1)
        end(process for _, process, _ in self._everyone[1:] if self.rank == 0)


@atexit.register
def _finish() -> None:
    for group in list(_open_groups):
        group.close()
    if not _Job.is_broken:
        MPI.Finalize()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Defer Ctrl-C to the block's end, since a rank that leaves a step would hang the others."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[Any] = []
    handler = signal.signal(signal.SIGINT, lambda *signalled: received.append(signalled))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if received:
        signal.raise_signal(signal.SIGINT)
