"""A sharded bundle's ranks, over MPI. The first schedules and samples, and the others follow it."""

import sys
from dataclasses import replace
from pathlib import Path

from lmcast.bundle.read import Bundle, open_bundle
from lmcast.devices.protocol import Ranks
from lmcast.errors import LmcastError, UsageError
from lmcast.runtime.executors.local import LocalExecutor
from lmcast.runtime.executors.opening import Opened, Opening, open_local
from lmcast.runtime.ranks.broadcast import BroadcastingExecutor, follow
from lmcast.runtime.ranks.collectives import HostOps
from lmcast.runtime.ranks.group import RankGroup
from lmcast.trace import NO_TRACE, Trace


def open_ranks(group: RankGroup, folder: Path, opening: Opening, trace: Trace = NO_TRACE) -> Opened:
    """Load each rank's part of a bundle.

    On the first rank this returns an executor that runs on all of them. On the others it serves
    the first until that closes, and then ends the process.
    """
    with group.all_or_none():
        local = _open_together(group, folder, opening, trace)
        if group.rank == 0:
            return Opened(BroadcastingExecutor(local, group), local, group)
    follow(local, group)
    sys.exit(0)


def _open_together(group: RankGroup, folder: Path, opening: Opening, trace: Trace) -> LocalExecutor:
    """Open this rank's part. If any rank cannot, all stop, and the first says why."""
    local, bundle, error = None, None, None
    try:
        bundle = open_bundle(folder)
        _require_a_rank_for_each_shard(bundle, group)
    except LmcastError as cause:
        error = str(cause)
    group.agree(error, bundle and bundle.identity)
    assert bundle
    opening = replace(opening, threads=opening.threads or group.default_threads())
    try:
        part = bundle.of_rank(group.rank) if group.rank else bundle
        ranks = Ranks(group.rank, group.size, group.ordinal, group.exchange)
        local = open_local(part, opening, trace, ranks, HostOps(group).bind)
    except LmcastError as cause:
        error = str(cause)
    group.agree(error)
    assert local
    return local


def _require_a_rank_for_each_shard(bundle: Bundle, group: RankGroup) -> None:
    shard, count = bundle.manifest.shard, bundle.manifest.settings.shards
    if shard and shard.rank:
        raise UsageError(f"{bundle.folder} is one rank's part; name the bundle that holds it")
    if group.size != count:
        raise UsageError(
            f"{bundle.folder} has {count} shards, and the number of ranks is {group.size}; "
            f"start {count}, or compile it with --shards {group.size}"
        )
