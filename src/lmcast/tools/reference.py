"""A bundle's source, run in float32 by `transformers`."""

import contextlib
import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lmcast.errors import SourceError, needing_extra
from lmcast.formats import Array
from lmcast.models import named_tensors
from lmcast.models.multimodal import unwrapped
from lmcast.sources import Checkpoint, open_source


@dataclass(frozen=True)
class Trace:
    """The embedding and then each layer's result, and the logits."""

    layers: list[Array]
    logits: Array


def absence(name: str) -> str | None:
    if Path(name).is_absolute() and not Path(name).exists():
        return f"the bundle's source, {name}, is gone; say where it is with --source"
    return None


class Reference:
    def __init__(self, name: str, revision: str | None, mmproj: str | None) -> None:
        with needing_extra("verify", "torch transformers", "verify"):
            import torch
            import transformers
        if reason := absence(name):
            raise SourceError(reason)
        checkpoint = open_source(name, Path(mmproj) if mmproj else None, whole=False)
        try:
            with tempfile.TemporaryDirectory() as folder:  # it reads only plain UTF-8
                Path(folder, "config.json").write_text(json.dumps(dict(checkpoint.config)))
                config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            kind: Any = (
                transformers.AutoModelForImageTextToText
                if hasattr(config, "vision_config")
                else transformers.AutoModelForCausalLM
            )
            if checkpoint.is_converted:
                model = _filled(kind.from_config(config, dtype=torch.float32).eval(), checkpoint)
            else:
                model = kind.from_pretrained(
                    name,
                    config=config,
                    generation_config=transformers.GenerationConfig(),
                    dtype=torch.float32,
                    use_safetensors=True,
                    revision=revision,
                    trust_remote_code=False,
                )
        except Exception as cause:  # transformers passes on the errors of many libraries
            reason = str(cause).strip().partition("\n")[0]
            raise SourceError(f"transformers cannot load {name}: {reason}") from cause
        self._torch, self._model = torch, model
        self._layers = model.get_decoder().layers
        text = model.config.get_text_config()
        self.shape = text.vocab_size, text.hidden_size, len(self._layers)

    def run(
        self, ids: list[int], images: Mapping[str, Array], forced: Array | None = None
    ) -> Trace:
        """With `forced`, each layer's result is recorded and then replaced by the given one."""
        torch, found = self._torch, dict[int, Array]()

        def record(index: int, result: Any) -> Any:
            found[index] = result[0].numpy().copy()
            return result if forced is None else torch.tensor(forced[index][None])

        def before(module: object, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            return inputs if found else (record(0, inputs[0]), *inputs[1:])

        def after(index: int, module: object, inputs: object, result: Any) -> Any:
            return record(index, result)

        with contextlib.ExitStack() as hooks, torch.inference_mode():
            for index, layer in enumerate(self._layers, 1):
                hooks.enter_context(layer.register_forward_pre_hook(before))
                hooks.enter_context(layer.register_forward_hook(partial(after, index)))
            inputs = {name: torch.tensor(values) for name, values in images.items()}
            logits = self._model(torch.tensor([ids]), use_cache=False, **inputs).logits[0].numpy()
        for index in range(1, len(self._layers) + 1):  # a layer that was skipped changed nothing
            found.setdefault(index, (found if forced is None else forced)[index - 1])
        return Trace([found[index] for index in sorted(found)], logits)


def _filled(model: Any, checkpoint: Checkpoint) -> Any:
    """With the values as lmcast reads them, so this checks the kernels and not the reading."""
    stored = named_tensors(checkpoint) or {}
    for name, parameter in unwrapped(model.state_dict()).items():
        if name in stored:
            parameter.numpy()[...] = stored[name].read()
    return model
