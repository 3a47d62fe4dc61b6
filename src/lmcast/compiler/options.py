"""The compile options, their limits and their defaults."""

import math
import warnings
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from lmcast.bundle.manifest import Settings
from lmcast.devices.cpu import host
from lmcast.errors import UsageError, explain
from lmcast.formats.paged import ELEMENTS
from lmcast.kernels.tables import TABLES, Table
from lmcast.models.state import CELLS, Limits
from lmcast.units import read_size

# Float32 holds every position up to here exactly, which RoPE's angles rely on.
LONGEST_CONTEXT = 1 << 24


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    quant: Literal["f32", "f16", "bf16", "int8", "int4"] | None = None
    group: Literal[32, 64, 128] = 32
    kv: Literal["f32", "f16", "int8"] | None = None
    context: int | None = Field(default=None, ge=1, le=LONGEST_CONTEXT)
    batch: int = Field(default=8, ge=1, le=1024)
    chunk: int = Field(default=128, ge=1, le=8192)
    images: int = Field(default=4, ge=0, le=64)
    kv_tokens: int | None = Field(default=None, ge=1, lt=2**35)
    memory: Annotated[int, BeforeValidator(read_size)] | None = None
    target: str = "native"
    jobs: int | None = Field(default=None, ge=1, le=1024)

    @field_validator("target", mode="before")
    @classmethod
    def _known_target(cls, target: object) -> object:
        if isinstance(target, list | tuple):
            if len(target) != 1:
                raise ValueError("a bundle has one target")
            (target,) = target
        if target not in ("native", *TABLES):
            raise ValueError(f"expected one of native, {', '.join(TABLES)}")
        return target

    @property
    def table(self) -> Table:
        if self.target != "native":
            return TABLES[self.target]
        return next(t for t in TABLES.values() if not host.lacking(t.machine, t.features))

    def limits(
        self,
        trained_context: int,
        together: int = 0,
        image_positions: int = 0,
        widest: float = math.inf,
    ) -> Limits:
        """`together` and `image_positions` are for one image. No layer sees more than `widest`."""
        context = self.context or min(4096, trained_context)
        if context > trained_context:
            warnings.warn(
                f"a context of {context} is past the model's own {trained_context}; "
                "answers may get worse beyond that",
                stacklevel=1,
            )
        has_pages = widest >= context
        tokens = (self.kv_tokens if has_pages else None) or self.batch * (
            context + -context % CELLS
        )
        if tokens < context and self.context:
            raise UsageError(
                f"--kv-tokens {tokens} cannot hold one sequence of --context {context}; "
                "raise the first, or lower the second"
            )
        if tokens < context:
            warnings.warn(f"the context is cut to {tokens}, to fit --kv-tokens", stacklevel=1)
        kv = ELEMENTS[self.kv or ("f32" if self.quant == "f32" else "f16")]
        context = min(context, tokens)
        together = min(together, context)
        # An image's rows come in one step, beside the rows of the sequences that are decoding.
        rows = max(self.batch, self.chunk, together + self.batch - 1)
        return Limits(
            kv, context, self.batch, rows, tokens, together, self.images * image_positions
        )

    def settle(self, limits: Limits, parameters: int) -> Settings:
        """Fill in the defaults that depend on the model."""
        return Settings(
            quant=self.quant or ("int8" if parameters < 1e9 else "int4"),
            group=self.group,
            kv=limits.kv.name,
            context=limits.context,
            batch=self.batch,
            chunk=self.chunk,
            images=self.images,
            kv_tokens=limits.kv_tokens,
        )


def read_options(given: Mapping[str, object]) -> Options:
    try:
        return Options.model_validate({k: v for k, v in given.items() if v is not None})
    except ValidationError as cause:
        raise UsageError(f"bad compile option: {explain(cause)}") from cause
