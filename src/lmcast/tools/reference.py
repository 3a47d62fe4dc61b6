"""A bundle's source, run in float32 by `transformers`."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lmcast.errors import LmcastError, SourceError
from lmcast.formats import Array


@dataclass(frozen=True)
class Trace:
    """The embedding and then each layer's result, and the logits."""

    layers: list[Array]
    logits: Array


class Reference:
    def __init__(self, name: str, revision: str | None) -> None:
        try:
            import torch
            import transformers
        except ImportError as cause:
            raise LmcastError(
                "verify needs PyTorch and transformers; install lmcast's `verify` extra, "
                "or run `pip install torch transformers`"
            ) from cause
        if Path(name).is_absolute() and not Path(name).is_dir():
            raise SourceError(
                f"the bundle's source, {name}, is gone; say where it is with --source"
            )
        try:
            model: Any = transformers.AutoModelForCausalLM.from_pretrained(
                name,
                revision=revision,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
            )
        except Exception as cause:  # transformers passes on the errors of many libraries
            reason = str(cause).strip().partition("\n")[0]
            raise SourceError(f"transformers cannot load {name}: {reason}") from cause
        self._torch, self._model = torch, model
        self._modules = _layers(model)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The vocabulary, the width and the number of layers."""
        vocabulary, width = self._modules[0].weight.shape
        return vocabulary, width, len(self._modules) - 1

    def run(self, ids: list[int], forced: Sequence[Array] = ()) -> Trace:
        """With `forced`, each layer's result is recorded and then replaced by the given one."""
        layers: list[Array] = []

        def record(index: int, module: object, inputs: object, result: Any) -> Any:
            layers.append(result[0].numpy().copy())
            return self._torch.tensor(forced[index][None]) if forced else None

        with contextlib.ExitStack() as hooks, self._torch.inference_mode():
            for index, module in enumerate(self._modules):
                hooks.enter_context(module.register_forward_hook(partial(record, index)))
            logits = self._model(self._torch.tensor([ids]), use_cache=False).logits[0].numpy()
        return Trace(layers, logits)


def _layers(model: Any) -> list[Any]:
    return [model.get_input_embeddings(), *model.get_decoder().layers]
