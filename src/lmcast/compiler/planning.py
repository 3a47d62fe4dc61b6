"""From a checkpoint to a plan of every launch and every byte. Nothing is encoded or compiled."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from lmcast.compiler.arrange import Arrangement, arrange
from lmcast.compiler.lowering import UNTUNED, Lowered, Tuning, lower
from lmcast.compiler.options import Options
from lmcast.devices.cpu.plan import Plan, plan
from lmcast.devices.layout import Layout, lay_out
from lmcast.sources import Checkpoint


@dataclass(frozen=True)
class Planned:
    lowered: Lowered
    arrangement: Arrangement
    plan: Plan  # the CPU's
    layout: Layout | None  # the device's

    @cached_property
    def sizes(self) -> Mapping[str, int]:
        """Of the buffers on the CPU and the device together."""
        others = self.layout.sizes if self.layout else {}
        return {name: size + others.get(name, 0) for name, size in self.plan.sizes.items()}

    @property
    def total(self) -> int:
        return sum(self.sizes.values())


def plan_model(checkpoint: Checkpoint, options: Options, tuning: Tuning = UNTUNED) -> Planned:
    lowered = lower(checkpoint, options, tuning)
    arrangement = arrange(lowered)
    on_cpu = plan(arrangement.routines, arrangement.offloads, options.table)
    device, segments = lowered.device, arrangement.segments.values()
    layout = lay_out(device, arrangement.offloads, segments) if device else None
    return Planned(lowered, arrangement, on_cpu, layout)
