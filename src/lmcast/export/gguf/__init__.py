"""Writes a source or a bundle as GGUF files for llama.cpp, by way of its family's mapping."""

import contextlib
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lmcast.compiler.lowering import FloatModel, float_model
from lmcast.compiler.options import SMALL_MODEL, Options
from lmcast.compiler.pipeline import tuner_for
from lmcast.errors import UsageError
from lmcast.export.gguf.exact import ExactTensors
from lmcast.export.gguf.prompts import prompt_differences
from lmcast.export.gguf.tensors import (
    FILE_TYPES,
    TextTensors,
    file_type_number,
    float_entries,
    tower_entries,
)
from lmcast.export.gguf.vocabulary import vocabulary_metadata
from lmcast.export.gguf.writer import Contents, write_file
from lmcast.export.sources import inputs_for, options_for
from lmcast.families import Vision, named_tensors, read_config, read_vision
from lmcast.families.gguf import Export, GgufMapping
from lmcast.families.gguf.tower import TowerMapping
from lmcast.families.registry import TEXT_MODELS, VISION_MODELS
from lmcast.files import writing
from lmcast.formats import Stored
from lmcast.ir.entry_points import Entry
from lmcast.ir.graph import Graph
from lmcast.nn.config import Config
from lmcast.outputs.sealed import check_destination, replacing
from lmcast.quantise.weight_formats import require_rounding, warn_of_second_rounding
from lmcast.runtime.calibration_text import sample
from lmcast.sources import Checkpoint
from lmcast.sources.gguf.chat import sampling_metadata

# The file type that each value of --quant stands for.
_BY_QUANT = {"f32": "F32", "f16": "F16", "bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}

# The options that apply to an export. The others only shape a bundle.
_OPTIONS = {"quant", "calibrate", "context", "lora", "mmproj", "base", "images", "jobs", "recipe"}


def export_gguf(
    source: str,
    output: Path,
    type: str | None,
    given: Mapping[str, object],
    show: bool,
    inexact: bool = False,
    force: bool = False,
) -> list[Path]:
    """Write a model, and return the path of its file and, if it has a tower, that of its mmproj.

    `given` holds the compile options, and `show` turns on progress bars. A model that llama.cpp
    would run differently from lmcast is refused, unless the export may be `inexact`.
    """
    options = options_for(source, given)
    type, inputs = _file_type(type, options), inputs_for(source, options, output)
    checkpoint = inputs.checkpoint
    if options.lora or (checkpoint.quantised and checkpoint.quantised.index.contents.adapters):
        raise UsageError(
            "a GGUF export holds no unmerged adapter; give the adapter's own folder as the source, "
            "which merges it, or convert it with llama.cpp's convert_lora_to_gguf.py"
        )
    check_destination(output, force, inputs.local_paths)
    config, vision = read_config(checkpoint), read_vision(checkpoint) if options.images else None
    mapping = _mapping_of(config)
    model = mapping.write_config(config, options.context)
    tower = vision and _Tower.of(checkpoint, vision, config)
    paths = [output, output.with_name(f"mmproj-{output.name}")][: 1 + bool(tower)]
    for path in paths[1:]:
        check_destination(path, force, inputs.local_paths)
    metadata = model.metadata | {"general.type": "model", "general.quantization_version": 2}
    metadata |= vocabulary_metadata(
        checkpoint, config.vocab_size, mapping.tokenizer.byte_fallback_style, model.padding_token
    )
    metadata |= sampling_metadata(checkpoint.generation)
    differences = model.differences + prompt_differences(checkpoint, metadata)
    _require_same(differences + (tower.export.differences if tower else []), inexact)

    built = float_model(checkpoint, options)
    graphs, text = built.graphs, _text_tensors(checkpoint, built, mapping, type)
    workers = options.workers(show)

    with writing(output), contextlib.ExitStack() as stack:
        calibrated: Mapping[str, Stored] = {}
        if options.calibrate:
            require_rounding(graphs[Entry.STEP], text.formats)
            tuner = stack.enter_context(tuner_for(checkpoint, options.calibrate, workers, sample))
            calibrated = stack.enter_context(tuner.calibrated(text.formats)).constants
        entries = text.entries(calibrated) + float_entries(model.tensors)
        metadata["general.file_type"] = file_type_number(text.file_type, entries)
        files = [Contents(model.architecture, metadata, entries)]
        if tower:
            name = metadata["general.name"]
            files.append(tower.contents(name, text.file_type, graphs[Entry.TOWER], text.stored))
        with replacing(paths, force, inputs.local_paths) as drafts:
            for draft, contents in zip(drafts, files, strict=True):
                write_file(draft, contents, workers)
            inputs.require_unchanged()
    return paths


def _text_tensors(
    checkpoint: Checkpoint, model: FloatModel, mapping: GgufMapping, type: str | None
) -> TextTensors:
    """Return a source's tensors, which are to be rounded, or else a bundle's as they are."""
    step, config = model.graphs[Entry.STEP], model.config
    if quantised := checkpoint.quantised:
        exact = ExactTensors(str(quantised.folder), quantised.constants, model.originals, type)
        tensors = exact.tower(model.graphs[Entry.TOWER]) if model.vision else {}
        return TextTensors(mapping, config, None, step, tensors | exact.text(step))
    stored = named_tensors(checkpoint, config)
    assert stored is not None
    parameters = sum(math.prod(tensor.shape) for tensor in stored.values())
    type = type or ("Q8_0" if parameters < SMALL_MODEL else "Q4_K_M")
    text = TextTensors(mapping, config, type, step, stored)
    warn_of_second_rounding(step.constants, text.formats, "F32 holds them exactly")
    return text


def _mapping_of(config: Config) -> GgufMapping:
    mapping = TEXT_MODELS[config.model_type].gguf
    if not (mapping and mapping.can_export):
        raise UsageError(
            f"lmcast knows no GGUF layout for {config.model_type}, and cannot export it"
        )
    return mapping.for_export(config) if mapping.for_export else mapping


@dataclass(frozen=True)
class _Tower:
    """An image tower that is to be written as an mmproj file."""

    mapping: TowerMapping
    vision: Vision
    export: Export

    @classmethod
    def of(cls, checkpoint: Checkpoint, vision: Vision, text: Config) -> "_Tower":
        model_type = checkpoint.config["model_type"]
        tower = VISION_MODELS[model_type].tower
        if not (tower and tower.gguf) or tower.gguf.regroup:
            raise UsageError(
                f"lmcast cannot write the tower of {model_type} as GGUF; export with --images 0"
            )
        return cls(tower.gguf, vision, tower.gguf.write_config(vision.config, vision.tiler, text))

    def contents(
        self, name: object, text_type: str | None, graph: Graph, stored: Mapping[str, Stored]
    ) -> Contents:
        """Return the file's contents. A source's matrices are F16, unless the text's are F32."""
        type = text_type and ("F32" if text_type == "F32" else "F16")
        entries = tower_entries(self.mapping, self.vision.config, type, graph, stored)
        metadata = {
            "general.type": "mmproj",
            "general.name": name,
            "general.file_type": file_type_number(type, entries),
            "clip.projector_type": self.mapping.projector,
            "clip.has_vision_encoder": True,
            "clip.use_gelu": True,
        }
        return Contents("clip", metadata | self.export.metadata, entries)


def _require_same(differences: list[str], inexact: bool) -> None:
    """Raise UsageError if llama.cpp would run the model differently, or warn if `inexact`."""
    if not differences:
        return
    finding = f"llama.cpp would not run this model as lmcast does: it {'; it '.join(differences)}"
    if not inexact:
        raise UsageError(f"{finding}. With --inexact, the file is written all the same")
    warnings.warn(finding, stacklevel=1)


def _file_type(type: str | None, options: Options) -> str | None:
    """Return the file type that --type or --quant asks for, if any, and check the other options."""
    for name in sorted(options.model_fields_set - _OPTIONS):
        if name in ("size", "formats", "group"):
            raise UsageError(f"a GGUF takes no {name}; choose its formats with --type")
        warnings.warn(f"{name} is ignored, because a GGUF does not hold it", stacklevel=1)
    quant = options.quant if "quant" in options.model_fields_set else None
    if type and quant:
        raise UsageError("give --type or --quant, not both")
    if not (asked := type or quant):
        return None
    if (name := _BY_QUANT.get(asked, asked.upper())) not in FILE_TYPES:
        raise UsageError(f"lmcast cannot write {name}; --type takes {', '.join(FILE_TYPES)}")
    return name
