"""`lmcast export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from lmcast.cli.shared import SourceArgument, note, with_compile_options
from lmcast.errors import UsageError
from lmcast.units import in_units


@with_compile_options
def export(
    options: dict[str, object],
    source: SourceArgument,
    output: Annotated[Path, Option("-o", "--output", metavar="PATH", help="The file to write.")],
    format: Annotated[str, Option(help="Only gguf.")] = "gguf",
    type: Annotated[
        str | None,
        Option(
            help="F32, F16, BF16, Q8_0, Q4_0 or Q4_K_M. Default: Q8_0 under 1B parameters, "
            "else Q4_K_M."
        ),
    ] = None,
) -> None:
    """Write a source for llama.cpp."""
    from lmcast.tools.export import export_gguf  # it imports the whole compiler

    if format.lower() != "gguf":
        raise UsageError(f"lmcast cannot export {format}; --format takes gguf")
    for path in export_gguf(source, output.expanduser(), type, options, show=True):
        note(f"Wrote {path}: {in_units(path.stat().st_size)}")
