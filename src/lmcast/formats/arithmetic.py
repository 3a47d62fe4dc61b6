"""The number formats in which a device says that it computes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from lmcast.formats import WeightFormat, weight_format
from lmcast.formats.grouped import Grouped
from lmcast.formats.paged import ELEMENTS
from lmcast.formats.plain import FLOATS

# The largest code of each kind of integer activations. Codes are symmetric around zero.
_LARGEST_CODES = {"int8-row": 127, "int8-static": 127, "int16-static": 32767}


@dataclass(frozen=True)
class Arithmetic:
    """The formats that a device wants. By default it takes any, and computes in float32.

    - `weights` names the formats of its matrices. Of two with as many bits, the first is preferred.
    - `activations` is `f32`; or `f16` or `bf16`, to which its ops may round their operands and
      their results; or the integers to which it rounds the input of a matmul on integer weights.
      Those have a scale for each row (`int8-row`), or a calibrated one for each matmul
      (`int8-static` and `int16-static`).
    - `cache` is the format of its KV cache, as `--kv` names it.
    """

    weights: Sequence[str] = ()
    activations: str = "f32"
    cache: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.weights, str):
            raise ValueError("weights is a list of formats, and not one text")
        for name in (name for name in self.weights if not weight_format(name)):
            raise ValueError(f"{name!r:.80} is no weight format, such as bf16, int8c or int4g32z")
        if self.activations not in (kinds := [*FLOATS, *_LARGEST_CODES]):
            raise ValueError(
                f"activations is {self.activations!r:.80}; it takes {', '.join(kinds)}"
            )
        if self.cache not in (None, *ELEMENTS):
            raise ValueError(f"cache is {self.cache!r:.80}; it takes {', '.join(ELEMENTS)}")

    @cached_property
    def formats(self) -> list[WeightFormat]:
        """The formats that `weights` names."""
        return list(filter(None, map(weight_format, self.weights)))

    @property
    def largest_code(self) -> int | None:
        """The largest integer that a matmul's input is rounded to, or None if it stays float."""
        return _LARGEST_CODES.get(self.activations)

    @property
    def is_static(self) -> bool:
        """Whether each matmul's input has one fixed scale, which calibration must measure."""
        return self.activations.endswith("-static")

    def takes(self, format: object) -> bool:
        """Return whether the device takes matrices of a format."""
        return not self.weights or format in self.formats

    def reaches(self, format: WeightFormat) -> bool:
        """Return whether the device takes some format with at least as many bits as this one."""
        return not self.weights or any(_bits(own) >= _bits(format) for own in self.formats)

    def nearest(self, wanted: WeightFormat) -> WeightFormat:
        """Return the device's narrowest format that has as many bits as the wanted one.

        If it has none, integers get its widest format, and floats stay as they are.
        """
        if self.takes(wanted) or not (self.reaches(wanted) or isinstance(wanted, Grouped)):
            return wanted
        enough = (bits for bits in map(_bits, self.formats) if bits >= _bits(wanted))
        bits = min(enough, default=max(map(_bits, self.formats)))
        fitting = [own for own in self.formats if _bits(own) == bits]
        return next((own for own in fitting if _group(own) == _group(wanted)), fitting[0])


# That of the CPU, and of any device that states none.
UNSTATED = Arithmetic()


def _bits(format: WeightFormat) -> int:
    return format.bits if isinstance(format, Grouped) else 8 * format.row_bytes(1)


def _group(format: WeightFormat) -> int | None:
    return format.group if isinstance(format, Grouped) and not format.per_channel else None
