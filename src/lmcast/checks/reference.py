"""Runs a bundle's source in float32 with `transformers`, as the reference for `lmcast verify`."""

import contextlib
import copy
import importlib.util
import json
import math
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gguf

from lmcast.errors import LmcastError, SourceError, needing_extra
from lmcast.families import named_tensors, read_config, renamed
from lmcast.families.registry import GGUF_READERS, TEXT_MODELS
from lmcast.formats import Array, Stored
from lmcast.native import host
from lmcast.sources import Checkpoint
from lmcast.sources.gguf import find_gguf, open_gguf
from lmcast.sources.gguf.file import File, read_file


@dataclass(frozen=True)
class Trace:
    """What one run of a model computed: the embeddings, each layer's result, and the logits."""

    layers: list[Array]
    logits: Array


def require_transformers() -> None:
    """Raise LmcastError unless `torch` and `transformers` are installed."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise LmcastError(
            "comparing a bundle with its source needs torch and transformers; install lmcast's "
            "`verify` extra, or check only its files with --against checksums"
        )


def reference_config(checkpoint: Checkpoint) -> Any:
    """Return a checkpoint's config as `transformers` reads it from a file, with its infinities."""
    import transformers

    with tempfile.TemporaryDirectory() as folder:  # it reads only plain UTF-8
        Path(folder, "config.json").write_text(json.dumps(dict(checkpoint.config)))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


class Reference:
    """A checkpoint, loaded into its model in `transformers`.

    One that does not fit in memory is loaded a layer at a time, as it runs.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        with needing_extra("verify", "torch transformers", "verify"):
            import torch
            import transformers
            from transformers.initialization import no_init_weights
        name, first_file = checkpoint.name, checkpoint.weight_files()[0].path
        filler = _Filler(checkpoint := _read_independently(checkpoint))
        # The default code for experts takes only widths that are multiples of four.
        plain = {"dtype": torch.float32, "experts_implementation": "eager"}
        try:
            config = reference_config(checkpoint)
            kind: Any = (
                transformers.AutoModelForImageTextToText
                if hasattr(config, "vision_config")
                else transformers.AutoModelForCausalLM
            )
            if not filler.fits_memory:
                with no_init_weights():
                    model = kind.from_config(config, **plain).eval()
                model.tie_weights()
                filler.untie(model)
                filler.fill_by_layer(model)
            elif checkpoint.is_converted or checkpoint.base:  # which `transformers` cannot load
                model = kind.from_config(config, **plain).eval()
                filler.untie(model)
                filler.fill(model.state_dict())
            else:
                model = kind.from_pretrained(
                    first_file.parent,
                    config=config,
                    generation_config=transformers.GenerationConfig(),
                    use_safetensors=True,
                    trust_remote_code=False,
                    **plain,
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
        """Run the model on a prompt. `images` holds the keyword arguments for its images.

        With `forced`, each layer's result is recorded and then replaced by the given one, so that
        errors do not build up from layer to layer.
        """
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


def headless_model(checkpoint: Checkpoint) -> tuple[Any, Mapping[str, Stored]]:
    """Return a checkpoint's layers as a model of `transformers`, and all its tensors by name."""
    with needing_extra("verify", "torch transformers", "verify"):
        import torch
        import transformers
    filler = _Filler(checkpoint := _read_independently(checkpoint))
    config = reference_config(checkpoint).get_text_config()
    model = transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
    filler.fill(model.state_dict())
    return model, filler.stored


def _read_independently(checkpoint: Checkpoint) -> Checkpoint:
    """Return a checkpoint whose tensors, if it is a GGUF file, the `gguf` package decodes."""
    if checkpoint.base or not find_gguf(first_file := checkpoint.weight_files()[0].path):
        return checkpoint
    mmproj = Path(checkpoint.mmproj) if checkpoint.mmproj else None
    return open_gguf(first_file, mmproj, GGUF_READERS, _read_with_package)


def _read_with_package(path: Path) -> File:
    """Read a GGUF file, with llama.cpp's `gguf` package finding and decoding its tensors.

    A fault in lmcast's own decoding then shows up as a difference. If the package lacks one of the
    file's types, lmcast's own values must serve.
    """

    def values(tensor: gguf.ReaderTensor, shape: tuple[int, ...], rows: slice) -> Array:
        if len(shape) > 1:
            return gguf.dequantize(tensor.data[rows], tensor.tensor_type).reshape(-1, *shape[1:])
        return gguf.dequantize(tensor.data, tensor.tensor_type)[rows]

    file, tensors = read_file(path), {}
    try:
        for tensor in (tensor for part in file.paths for tensor in gguf.GGUFReader(part).tensors):
            shape = tuple(map(int, tensor.shape[::-1]))
            tensors[tensor.name] = Stored(shape, partial(values, tensor, shape))
            tensors[tensor.name].read(slice(1))
    except (ValueError, NotImplementedError):
        return file
    return replace(file, tensors=tensors)


class _Filler:
    """Copies a source's values into a model of `transformers`, as lmcast reads them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._config = checkpoint, read_config(checkpoint)
        self.stored = named_tensors(checkpoint, self._config) or {}

    @property
    def fits_memory(self) -> bool:
        """Whether all the values fit the free memory in float32, with room to spare."""
        return 5 * sum(math.prod(t.shape) for t in self.stored.values()) <= host.free_memory()

    def untie(self, model: Any) -> None:
        """Give a tied output head weights of its own, if the source has them beside its table."""
        head, table = model.get_output_embeddings(), model.get_input_embeddings()
        has_both = {"lm_head.weight", "model.embed_tokens.weight"} <= self.stored.keys()
        if has_both and head.weight is table.weight:
            head.weight = copy.deepcopy(head.weight)

    def fill(self, parameters: Mapping[str, Any]) -> None:
        """Fill some of the model's parameters, which are given under their names in it."""
        arrays = {name: parameter.numpy() for name, parameter in parameters.items()}
        arrays = renamed(self._checkpoint, self._config, arrays)
        layout = TEXT_MODELS[self._config.model_type].layout
        for name, view in layout.views(arrays, self._config).items():
            if name in self.stored:
                view[...] = self.stored[name].read()

    def fill_by_layer(self, model: Any) -> None:
        """Fill all but the text model's layers, each of which has its values only while it runs."""
        layers = set(model.get_decoder().layers)
        prefixes = {m: f"{name}." for name, m in model.named_modules() if m in layers}
        inside = tuple(prefixes.values())
        self.fill({n: value for n, value in model.state_dict().items() if not n.startswith(inside)})

        def load(layer: Any, inputs: object) -> None:
            self.fill(layer.state_dict(prefix=prefixes[layer]))

        def unload(layer: Any, inputs: object, result: object) -> None:
            for parameter in layer.parameters():  # memory that is never touched is not taken
                parameter.data = parameter.data.new_empty(parameter.shape)

        for layer in layers:
            layer.register_forward_pre_hook(load)
            layer.register_forward_hook(unload)
