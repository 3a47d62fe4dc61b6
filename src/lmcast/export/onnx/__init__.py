"""Exports a model as a folder for ONNX Runtime GenAI, or a split model as one file a program."""

import warnings
from collections.abc import Mapping
from pathlib import Path

from lmcast.bundle.manifest import CPU
from lmcast.compiler.options import Options
from lmcast.compiler.parts import chosen_parts, output_folder
from lmcast.compiler.pipeline import tuned
from lmcast.compiler.planning import plan_model
from lmcast.compiler.samples import check_sample_prompt, with_samples
from lmcast.errors import UsageError, needing_extra
from lmcast.export.sources import inputs_for, options_for
from lmcast.families import read_vision
from lmcast.files import writing
from lmcast.formats import FLOATS
from lmcast.ir.tensor import MODEL_OPS
from lmcast.runtime.calibration_text import sample
from lmcast.sources.quantised import Quantised

with needing_extra("onnx", "onnx", "exporting to ONNX"):
    from lmcast.export.onnx.genai import GenAiTranslator, write_genai
    from lmcast.export.onnx.qdq import QdqTarget
    from lmcast.export.onnx.split import write_split_programs

# These options choose where ops run or size a bundle's memory, and so mean nothing to an export.
_IGNORED = {
    "offload",
    "ngl",
    "cpu_moe",
    "n_cpu_moe",
    "on_cpu",
    "target",
    "os",
    "shards",
    "memory",
    "kv_tokens",
    "batch",
}


def export_onnx(
    source: str,
    output: Path,
    given: Mapping[str, object],
    show: bool,
    force: bool = False,
    qdq_bits: int | None = None,
) -> None:
    """Export a source or a bundle to the folder `output`, with the compile options in `given`.

    With `qdq_bits`, it is in the QDQ form, and each matmul's input has that many bits.
    """
    options = _export_options(options_for(source, given))
    options = options if qdq_bits is None else _qdq_options(options, qdq_bits)
    inputs, workers = inputs_for(source, options, output), options.workers(show)
    checkpoint = inputs.checkpoint
    if checkpoint.quantised:
        _require_exportable(checkpoint.quantised, options, qdq_bits is not None)
    if not options.split:
        if options.images and read_vision(checkpoint):
            warnings.warn(
                "only the text model is exported; --split layers has the tower", stacklevel=1
            )
        options = options.model_copy(update={"images": 0})
    planned = plan_model(checkpoint, options)
    if unknown := {tensor.op.label for tensor in planned.lowered.reasons} - MODEL_OPS.keys():
        raise UsageError(
            f"this model has the op {min(unknown)}, which lmcast cannot export to ONNX"
        )
    for op, reason in planned.lowered.reasons.items():
        formats = ", ".join(options.arithmetic.weights)
        raise UsageError(
            f"this model's {op.op.label} cannot be exported: "
            + (f"--qdq takes only the formats {formats}" if formats else reason)
        )
    check_sample_prompt(checkpoint, planned, options.sample_prompt)
    if not options.split:
        GenAiTranslator(planned.lowered)  # so that it refuses a model before any file is written
    chosen_parts(planned, options.only)
    with writing(output):
        folder = output_folder(output, inputs, planned, force)
        with (
            tuned(checkpoint, planned, options, workers, sample) as (planned, _),
            folder.writing() as draft,
        ):
            if options.split:
                planned = with_samples(checkpoint, planned, options.sample_prompt)
                write_split_programs(planned, chosen_parts(planned, options.only), draft, workers)
            else:
                write_genai(checkpoint, planned, draft, workers)
            inputs.require_unchanged()


def _require_exportable(weights: Quantised, options: Options, is_qdq: bool) -> None:
    """Raise UsageError unless the export can have a bundle's own values, and all its adapters."""
    if is_qdq:
        raise UsageError(
            f"{weights.folder} is quantised already, and --qdq would round its weights again; "
            f"export its source, {weights.index.source.name}"
        )
    if weights.index.contents.adapters and not options.split:
        raise UsageError(
            f"{weights.folder} has unmerged adapters, which only --split layers exports; or "
            "compile an adapter's own folder, which merges it, and export that bundle"
        )


def _export_options(options: Options) -> Options:
    """Return the options to plan with. Warn of those that are ignored, and refuse the unusable."""
    for name in sorted(
        options.model_fields_set & _IGNORED - ({"batch"} if options.batch == 1 else set())
    ):
        warnings.warn(f"{name} is ignored, because an ONNX file does not hold it", stacklevel=1)
    if options.kv in ("bf16", "int8") or options.stop_after:
        raise UsageError("an ONNX export takes no --kv bf16, --kv int8 or --stop-after")
    if options.device.partition(":")[0] not in (CPU, "onnx"):
        raise UsageError(f"an ONNX export is for no device, and so not for {options.device}")
    if not options.split and (options.only or options.lora or options.sample_prompt):
        raise UsageError(
            "in an ONNX export, --only, --lora and --sample-prompt need --split layers"
        )
    defaults = {name: Options.model_fields[name].default for name in _IGNORED}
    return options.model_copy(update=defaults | {"device": "onnx", "batch": 1})


def _qdq_options(options: Options, bits: int) -> Options:
    """Return the options for the QDQ form, which always calibrates."""
    if not options.split:
        raise UsageError("--qdq goes with --split layers")
    if bits not in (8, 16):
        raise UsageError(f"--qdq-bits takes 8 or 16, not {bits}")
    if options.quant in FLOATS or options.activations == "float":
        raise UsageError("--qdq quantises weights and activations; leave out the float formats")
    calibrated = options.model_copy(update={"calibrate": options.calibrate or True})
    return calibrated.for_device(QdqTarget(bits, options.group))
