"""A compiled program, and what the host does around each run of it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lmcast.devices.npu.memory import Area
from lmcast.devices.npu.simulator import Region, Result, simulate
from lmcast.devices.npu.table import Listing, fill
from lmcast.devices.protocol import Files
from lmcast.formats import Array

BINARY, MANIFEST, CHECK, STATISTICS = "program.bin", "manifest.json", "check.npz", "statistics.json"


@dataclass(frozen=True)
class Program:
    binary: bytes
    manifest: Mapping[str, Any]

    @classmethod
    def read(cls, files: Files) -> "Program":
        return cls(files[BINARY], json.loads(files[MANIFEST]))

    @cached_property
    def listings(self) -> list[Listing]:
        return list(map(Listing.read, self.manifest["lists"]))

    def time(self, inputs: Mapping[str, Array]) -> Result:
        """Only the inputs that place the rows are needed."""
        table, bounds = fill(self.listings, inputs)
        lasting = (Region(each["size"], each["is_state"]) for each in self.manifest["regions"])
        regions = [Region(self.manifest["scratch"], True), Region(bounds.nbytes, False), *lasting]
        return simulate(self.binary, table, regions, None)

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Mapping[str, Array],
        lasting: Mapping[str, Region],
        scratch: Region,
        memory: Array,
    ) -> Result:
        """`lasting` has its constants and its state. Rows that are missing are zeros."""
        assert scratch.data is not None and scratch.tags is not None
        data, tags = (each[: self.manifest["scratch"]] for each in (scratch.data, scratch.tags))
        tags[:] = 0
        for name, area in self._areas("inputs").items():
            _rows(tags, area)[:], given = area.tag, inputs[name]
            target = _rows(data, area).view(np.float32)
            target[: len(given)], target[len(given) :] = given.reshape(-1, target.shape[1]), 0
        table, bounds = fill(self.listings, inputs)
        own = [Region(len(data), True, data, tags), Region(bounds.nbytes, False, bounds)]
        result = simulate(
            self.binary, table, own + [lasting[r["name"]] for r in self.manifest["regions"]], memory
        )
        for name, area in self._areas("outputs").items():
            if name in outputs:
                outputs[name][:] = (
                    _rows(data, area)
                    .view(np.float32)[: len(outputs[name])]
                    .reshape(outputs[name].shape)
                )
        return result

    def _areas(self, kind: str) -> dict[str, Area]:
        return {name: Area(**fields) for name, fields in self.manifest[kind].items()}


def _rows(scratch: Array, area: Area) -> Array:
    return scratch[area.offset :][: area.rows * area.size].reshape(area.rows, area.size)
