"""Reads the checkpoints that Apple's MLX has quantised.

A matrix is `weight`, with its codes packed along the inputs, and `scales` and `biases`, which have
one number for each group. A value is code × scale + bias.
"""

from collections.abc import Mapping
from typing import NoReturn

import numpy as np
from pydantic import BaseModel, ConfigDict

from lmcast.errors import SourceError
from lmcast.formats import F16, F32, Coded, Grouped, Stored
from lmcast.sources.integers import unpack_bits
from lmcast.sources.safetensors import TensorView


class Mlx(BaseModel):
    """MLX's settings. Any other field is a module's name, with that module's own settings."""

    model_config = ConfigDict(extra="allow")

    bits: int
    group_size: int
    mode: str = "affine"

    def unpacked(self, views: Mapping[str, TensorView]) -> dict[str, Stored]:
        # MLX has its own layouts for those tensors, and in some such models its own norms too.
        if other := next((name for name, view in views.items() if len(view.shape) > 2), None):
            _refuse(f"has experts or convolutions, such as {other}, which are not supported")
        modules = [name.removesuffix(".scales") for name in views if name.endswith(".scales")]
        taken = {f"{module}.{part}" for module in modules for part in ("scales", "biases")}
        tensors = {name: view.stored() for name, view in views.items() if name not in taken}
        return tensors | {f"{module}.weight": self._matrix(module, views) for module in modules}

    def _matrix(self, module: str, views: Mapping[str, TensorView]) -> Stored:
        own = (self.model_extra or {}).get(module)
        settings = {"bits": self.bits, "group_size": self.group_size, "mode": self.mode}
        settings |= {"mode": "affine", **own} if isinstance(own, dict) else {}
        if (mode := settings["mode"]) != "affine":
            _refuse(f"has the mode {mode!r:.40}, and lmcast reads only the mode 'affine'")
        bits, group, scales = settings["bits"], settings["group_size"], views[f"{module}.scales"]
        words, biases = views.get(f"{module}.weight"), views.get(f"{module}.biases")
        if not (bits in range(2, 9) and group in (32, 64, 128) and len(scales.shape) == 2):
            _refuse(f"gives {module} {bits!r:.9} bits in groups of {group!r:.9}")
        assert isinstance(bits, int) and isinstance(group, int)
        count, width = scales.shape[0], scales.shape[1] * group
        expected = "U32", (count, width * bits // 32), scales.shape
        if not (words and biases and (words.dtype, words.shape, biases.shape) == expected):
            _refuse(f"has a {module} that does not suit {bits} bits in groups of {group}")
        numbers = np.stack([scales.floats(slice(None)), biases.floats(slice(None))])
        is_half = np.array_equal(F16.round(numbers), numbers)
        format = Grouped(bits, group, "m", scale=F16 if is_half else F32)

        def fetch(rows: slice) -> Coded:
            floats = {"scale": scales.floats(rows), "minimum": biases.floats(rows)}
            fields = {name: format.scale.encode(values) for name, values in floats.items()}
            return Coded(format, unpack_bits(words.integers(rows), format.bits), fields)

        return Stored((count, width), fetch, format)


def _refuse(clause: str) -> NoReturn:
    raise SourceError(
        f"MLX has quantised this checkpoint, and it {clause}; use the checkpoint that it came from"
    )
