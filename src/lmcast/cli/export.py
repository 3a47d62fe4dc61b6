"""The `lmcast export` command, which converts a model for another runtime."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lmcast.cli.shared import Force, Only, SamplePrompt, note, with_compile_options
from lmcast.errors import UsageError
from lmcast.files import expanded
from lmcast.units import in_units


@with_compile_options
def export(
    options: dict[str, object],
    source: Annotated[
        str,
        Argument(
            metavar="SOURCE",
            help="A Hugging Face id, a model folder or a GGUF file. Or a bundle, whose own values "
            "are written exactly.",
        ),
    ],
    output: Annotated[
        Path,
        Option("-o", "--output", metavar="PATH", help="The GGUF file or the ONNX folder to write."),
    ],
    format: Annotated[str, Option(help="The format to write: gguf or onnx.")] = "gguf",
    type: Annotated[
        str | None,
        Option(
            help="The type of a GGUF file's weights: F32, F16, BF16, Q8_0, Q4_0 or Q4_K_M. "
            "Default: Q8_0 under 1B parameters, else Q4_K_M; a bundle's matrices each get a type "
            "that holds them."
        ),
    ] = None,
    only: Only = None,
    qdq: Annotated[
        bool,
        Option(
            "--qdq",
            help="With --split layers, write only standard ONNX ops: QuantizeLinear and "
            "DequantizeLinear, with calibrated scales.",
        ),
    ] = False,
    qdq_bits: Annotated[
        int | None, Option(help="The bits of a matmul's input with --qdq: 8 or 16. Default: 16.")
    ] = None,
    sample_prompt: SamplePrompt = None,
    inexact: Annotated[
        bool,
        Option(
            "--inexact",
            help="Write a GGUF file even if llama.cpp would compute different results from it.",
        ),
    ] = False,
    force: Force = False,
) -> None:
    """Convert a model to GGUF for llama.cpp, or to ONNX for ONNX Runtime."""
    if format.lower() not in ("gguf", "onnx"):
        raise UsageError(f"lmcast cannot export {format}; --format takes gguf or onnx")
    if format.lower() == "onnx":
        if type:
            raise UsageError(
                "--type applies only to GGUF; for ONNX, choose the formats with --quant"
            )
        if inexact:
            raise UsageError("--inexact applies only to GGUF; leave it out for ONNX")
        from lmcast.export.onnx import export_onnx  # imported late: it loads the whole compiler

        if qdq_bits is not None and not qdq:
            raise UsageError("--qdq-bits goes with --qdq")
        given = options | {"only": only, "sample_prompt": sample_prompt}
        bits = (16 if qdq_bits is None else qdq_bits) if qdq else None
        export_onnx(source, expanded(output), given, show=True, force=force, qdq_bits=bits)
        note(f"Wrote {output}")
        return
    for_onnx = {
        "--only": only,
        "--qdq": qdq,
        "--qdq-bits": qdq_bits,
        "--sample-prompt": sample_prompt,
    }
    for flag in (flag for flag, value in for_onnx.items() if value):
        raise UsageError(f"{flag} applies only to ONNX; leave it out for GGUF")
    from lmcast.export.gguf import export_gguf

    written = export_gguf(
        source, expanded(output), type, options, show=True, inexact=inexact, force=force
    )
    for path in written:
        note(f"Wrote {path}: {in_units(path.stat().st_size)}")
