"""Opens the executor that a bundle needs: on the CPU alone, with a device, or on several ranks."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from lmcast.bundle.read import Bundle
from lmcast.native import host
from lmcast.native.session import Session
from lmcast.runtime.executors import Executor
from lmcast.runtime.executors.local import BindHost, LocalExecutor
from lmcast.trace import NO_TRACE, Trace

if TYPE_CHECKING:
    from lmcast.devices.protocol import Ranks
    from lmcast.runtime.ranks.group import RankGroup


@dataclass(frozen=True)
class Opening:
    """The options for opening a bundle. With shards, every rank gets the same ones."""

    threads: int | None = None
    map_weights: bool = False  # mapped weights load sooner, but decode slower until unmapped
    device: str | None = None  # the bundle's device, with another argument
    target: str | None = None  # one of the bundle's targets; by default the best


@dataclass(frozen=True)
class Opened:
    """An open bundle's `executor`, with its part in this process and the ranks that it leads."""

    executor: Executor
    local: LocalExecutor
    ranks: RankGroup | None = None


def open_executor(bundle: Bundle, opening: Opening, trace: Trace) -> Opened:
    """Load a bundle. If it has shards and no launcher has started their ranks, start them."""
    if not bundle.manifest.shard:
        local = open_local(bundle, opening, trace)
        return Opened(local, local)
    from lmcast.runtime.ranks import open_ranks  # it starts MPI
    from lmcast.runtime.ranks.group import RankGroup

    folder, count = bundle.folder.absolute(), bundle.manifest.settings.shards
    if host.launched_ranks():
        group = RankGroup.launched()
    else:
        group = RankGroup.spawn(count, [str(folder), json.dumps(asdict(opening))])
    return open_ranks(group, folder, opening, trace)


def open_local(
    bundle: Bundle,
    opening: Opening,
    trace: Trace = NO_TRACE,
    ranks: Ranks | None = None,
    bind_host: BindHost | None = None,
) -> LocalExecutor:
    """Load a bundle, or one rank's part of it."""
    threads = opening.threads or host.default_threads()
    map_weights = opening.map_weights and bundle.manifest.runs_alone
    session, device = Session(bundle, threads, map_weights, opening.target), None
    if bundle.manifest.device:
        from lmcast.devices.loaded import LoadedDevice  # it imports the IR, which is slow

        device = LoadedDevice(bundle, opening.device, threads, ranks, trace)
    return LocalExecutor(session, device, bind_host)
