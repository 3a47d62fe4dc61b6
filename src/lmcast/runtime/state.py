"""Turns the manifest's kinds of state into block tables, and into the scheduler's rules."""

import numpy as np

from lmcast.devices.cpu.session import Session
from lmcast.runtime.blocks import BlockManager
from lmcast.runtime.scheduler import Retention, Ring


def open_state(session: Session) -> tuple[BlockManager, Retention]:
    """Each slot owns all its blocks but pages, so those tables are filled here, once."""
    manifest, rings = session.manifest, []
    context, slots = manifest.settings.context, manifest.settings.batch
    # Without pages, there is nothing to run out of but slots.
    blocks = BlockManager(slots, context, np.zeros((slots, 1), np.int32).data)
    for state in manifest.state:
        table = session.view(state.table)
        if state.kind == "pages":
            blocks = BlockManager(state.blocks, state.cells, table.data)
        else:
            table[:] = np.arange(state.blocks).reshape(table.shape)
        if state.reach:
            rings.append(Ring(table.shape[1] * state.cells, state.reach))
    return blocks, Retention(tuple(rings), manifest.regime_length)
