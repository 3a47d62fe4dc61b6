"""Reads the Hugging Face checkpoints that another tool has quantised. Each method is one module."""

from collections.abc import Mapping
from typing import Any, Protocol, cast

from pydantic import BaseModel, ValidationError

from lmcast.errors import SourceError, explain
from lmcast.formats import Stored
from lmcast.sources.folder import Folder
from lmcast.sources.packed.gptq import Gptq
from lmcast.sources.packed.mlx import Mlx
from lmcast.sources.packed.mxfp4 import Mxfp4
from lmcast.sources.packed.scaled import CompressedTensors, Scaled
from lmcast.sources.safetensors import TensorView

# The class of each `quant_method`'s settings.
_METHODS: Mapping[str, type[BaseModel]] = {
    "gptq": Gptq,
    "awq": Gptq,
    "mxfp4": Mxfp4,
    "fp8": Scaled,
    "fbgemm_fp8": Scaled,
    "modelopt": Scaled,
    "compressed-tensors": CompressedTensors,
    "mlx": Mlx,
}
_OLDER_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "gptq",
    "hf_quant_config.json": "modelopt",
}


class Packing(Protocol):
    """The settings of one method of quantisation."""

    def unpacked(self, views: Mapping[str, TensorView]) -> dict[str, Stored]:
        """Return a checkpoint's tensors, with the parts of each quantised one put together."""


def read_packing(folder: Folder, config: dict[str, Any]) -> Packing | None:
    """Return a checkpoint's quantisation settings, or None if it is not quantised.

    They are removed from `config`, which then describes the unquantised model.
    """
    fields = config.pop("quantization_config", None)
    if isinstance(mlx := config.get("quantization"), dict) and "group_size" in mlx:
        return _validated(config.pop("quantization"), "mlx", "config.json's quantization")
    if fields is not None:
        return _validated(fields, "gptq", "config.json's quantization_config")
    older = next(filter(folder.has, _OLDER_FILES), None)
    return _validated(folder.json(older), _OLDER_FILES[older], older) if older else None


def _validated(fields: object, default_method: str, where: str) -> Packing:
    if not isinstance(fields, dict):
        raise SourceError(f"{where} must be an object of settings")
    given = {name: value for name, value in fields.items() if value is not None}
    method = str(given.get("quant_method", "awq" if "w_bit" in given else default_method)).lower()
    if method not in _METHODS:
        raise SourceError(
            f"in {where}, the method {method!r:.80} is not supported; lmcast reads "
            f"{', '.join(_METHODS)}, or use the unquantised checkpoint"
        )
    try:
        return cast(Packing, _METHODS[method].model_validate(given | {"quant_method": method}))
    except ValidationError as cause:
        raise SourceError(f"in {where}, {explain(cause)}") from cause
